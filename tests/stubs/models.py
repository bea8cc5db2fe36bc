"""A stub server that implements OpenAI's, Anthropic's and TypeSafe's protocols.

    with ModelStub() as stub, launch_server(config=stub.build_config("small"), env=stub.env):
        stub.script = lambda call: {"rating": 4}

A script returns a dict (a JSON answer, or a decision model's answers by field), a string, or a
`Reply`, and may be async. Without one, each field gets the first value that its schema allows.
The stub runs in a thread. `python -m tests.stubs.models PORT DELAY` runs it as a process.
"""

import asyncio
import json
import sys
import threading
import time
from dataclasses import dataclass, field

from tests.harness.apps import serve_app_in_thread
from tests.harness.concurrency import resolve_awaitable

API_KEY = "sk-stub-0123456789abcdef"
PROVIDERS = {
    "/v1/chat/completions": "openai",
    "/v1/messages": "anthropic",
    "/v1/systemone": "typesafe",
}


@dataclass
class Reply:
    """A scripted response."""

    content: object = None
    tool_calls: list = field(default_factory=list)
    """Pairs of a tool's name and its arguments."""
    status: int = 200
    """If it is not 200, `content` is the error message."""
    headers: dict = field(default_factory=dict)
    cut_off: bool = False
    delay: float = 0
    usage: tuple | None = (100, 20)
    body: bytes | None = None
    """A raw response body that replaces the generated one."""


@dataclass
class Call:
    """A request that the stub received."""

    provider: str
    headers: dict
    body: dict
    received_at: float = field(default_factory=time.monotonic)

    @property
    def model(self):
        return self.body["model"]

    @property
    def system(self):
        """The text of the system prompt."""
        messages = self.body.get("messages", [])
        contents = [
            message["content"] for message in messages if message["role"] in ("system", "developer")
        ]
        return "\n".join(map(_extract_text, [self.body.get("system"), *contents])).strip()

    @property
    def prompt(self):
        """The text of the last user message, or a decision model's state."""
        if self.provider == "typesafe":
            return _extract_text(self.body["state"])
        texts = [
            _extract_text(message["content"])
            for message in self.body["messages"]
            if message["role"] == "user"
        ]
        return [text for text in texts if text][-1]

    @property
    def tools(self):
        """The names of the tools that the request offers."""
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    @property
    def tool_results(self):
        """The texts of the tool results in the request."""
        messages = self.body["messages"]
        blocks = [
            block
            for message in messages
            if isinstance(message.get("content"), list)
            for block in message["content"]
        ]
        results = [message for message in messages if message["role"] == "tool"]
        results += [block for block in blocks if block["type"] == "tool_result"]
        return [_extract_text(result["content"]) for result in results]

    @property
    def schema(self):
        """The JSON schema that the request sets for the answer, if any."""
        openai = self.body.get("response_format", {}).get("json_schema")
        return (openai or self.body.get("output_config", {}).get("format", {})).get("schema")


def _extract_text(content):
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content if isinstance(content, str) else json.dumps(content) if content else ""


class ModelStub:
    """An ASGI application that records model calls and answers them by script."""

    def __init__(self, script=None, *, port=0):
        self.script = script
        self.scripts = {}
        """Scripts by model name, which take precedence over `script`."""
        self.calls = []
        self.in_flight, self.max_in_flight = set(), 0
        self.env = {"STUB_KEY": API_KEY}
        self._server_context = serve_app_in_thread(self, port)

    def build_config(self, name, provider="openai", **settings):
        """Return a `[models.NAME]` table that points to this stub. See `build_model_config`."""
        return build_model_config(self.url, name, provider, **settings)

    def reset(self):
        """Remove the scripts and the recorded calls."""
        self.script, self.scripts, self.calls, self.max_in_flight = None, {}, [], 0
        self.in_flight.clear()  # An earlier test may have left a call waiting.

    def __enter__(self):
        self.url = self._server_context.__enter__()
        return self

    def __exit__(self, *exc_info):
        self._server_context.__exit__(*exc_info)

    async def __call__(self, scope, receive, send):
        request_body, has_more_body = b"", True
        while has_more_body:
            event = await receive()
            request_body, has_more_body = (
                request_body + event.get("body", b""),
                event.get("more_body"),
            )
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        call = Call(PROVIDERS.get(scope["path"]), headers, json.loads(request_body or "{}"))
        self.calls.append(call)
        self.in_flight.add(id(call))
        self.max_in_flight = max(self.max_in_flight, len(self.in_flight))
        try:
            reply = await self._run_script(call)
            await asyncio.sleep(reply.delay)
        finally:
            self.in_flight.discard(id(call))
        build_response = (
            _RESPONSE_BUILDERS[call.provider] if reply.status == 200 else _build_error_response
        )
        body = reply.body or json.dumps(build_response(call, reply)).encode()
        response_headers = {
            "content-type": "application/json",
            "content-length": len(body),
        } | reply.headers
        raw_headers = [
            (name.encode(), str(value).encode()) for name, value in response_headers.items()
        ]
        await send({"type": "http.response.start", "status": reply.status, "headers": raw_headers})
        await send({"type": "http.response.body", "body": body})

    async def _run_script(self, call):
        key = call.headers.get("authorization", "").removeprefix("Bearer ")
        if call.provider is None:
            return Reply("Unknown request URL", status=404)
        if key != API_KEY:
            return Reply(f"Incorrect API key provided: {key}", status=401)
        script = self.scripts.get(call.model, self.script)
        answer = script(call) if script else None
        answer = await resolve_awaitable(answer)
        return answer if isinstance(answer, Reply) else Reply(answer)


def build_model_config(url, name, provider="openai", **settings):
    """Return a `[models.NAME]` table for all tenants. A setting of `None` is omitted.

    A million input tokens cost 1 USD, and a million output tokens cost 2 USD.
    """
    entry = {
        "model": f"{provider}:{name}",
        "base_url": f"{url}/v1" if provider == "openai" else url,
        "api_key_env": "STUB_KEY",
        "input_price": 1,
        "output_price": 2,
        "tenants": ["*"],
    } | settings
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in entry.items() if value is not None]
    return f"[models.{name}]\n{''.join(lines)}"


def _generate_default_value(schema):
    if "properties" in schema:
        return {name: _generate_default_value(part) for name, part in schema["properties"].items()}
    if "anyOf" in schema:
        return _generate_default_value(schema["anyOf"][0])
    defaults = {"boolean": True, "integer": 1, "number": 1, "string": "Fine."}
    return schema["enum"][0] if "enum" in schema else defaults[schema["type"]]


def _render_content(call, reply):
    content = reply.content
    if content is None and not reply.tool_calls:
        content = _generate_default_value(call.schema) if call.schema else "Done."
    return json.dumps(content) if isinstance(content, dict) else content


def _build_usage(reply, *names):
    return {"usage": dict(zip(names, [*reply.usage, sum(reply.usage)], strict=False))}


def _build_openai_response(call, reply):
    message = {"role": "assistant", "content": _render_content(call, reply), "refusal": None}
    for index, (name, arguments) in enumerate(reply.tool_calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        tool_call = {
            "id": f"call_{call.received_at}_{index}",
            "type": "function",
            "function": function,
        }
        message.setdefault("tool_calls", []).append(tool_call)
    stop_reason = "length" if reply.cut_off else "tool_calls" if reply.tool_calls else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": call.model,
        "choices": [{"index": 0, "message": message, "finish_reason": stop_reason}],
    } | (
        _build_usage(reply, "prompt_tokens", "completion_tokens", "total_tokens")
        if reply.usage
        else {}
    )


def _build_anthropic_response(call, reply):
    text = _render_content(call, reply)
    blocks = [] if text is None else [{"type": "text", "text": text}]
    for index, (name, arguments) in enumerate(reply.tool_calls):
        tool_call = {
            "id": f"toolu_{int(call.received_at * 1e6)}_{index}",
            "name": name,
            "input": arguments,
        }
        blocks.append({"type": "tool_use", **tool_call})
    stop_reason = "max_tokens" if reply.cut_off else "tool_use" if reply.tool_calls else "end_turn"
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": None,
    } | _build_usage(reply, "input_tokens", "output_tokens")


def _build_typesafe_response(call, reply):
    """Answer each question from `reply.content`.

    A boolean field is scripted as a probability, any other as a value or (value, confidence).
    """
    values, answers = reply.content or {}, {}
    for name, question in call.body["questions"].items():
        if question["type"] == "noul":
            answers[name] = {"type": "noul", "noul": float(values.get(name, 0.9))}
            continue
        options = list(question["criteria"])
        scripted_value = values.get(name, options[0])
        choice, confidence = (
            scripted_value if isinstance(scripted_value, tuple) else (scripted_value, 0.9)
        )
        other_probability = (1 - confidence) / (len(options) - 1)
        probabilities = dict.fromkeys(options, other_probability) | {str(choice): confidence}
        answers[name] = {"type": "choice", "choice": str(choice), "confidence": confidence}
        answers[name]["probabilities"] = probabilities
    return {"model": call.model, "answers": answers} | _build_usage(
        reply, "input_tokens", "output_tokens"
    )


def _build_error_response(call, reply):
    error = {"type": "api_error", "message": reply.content or "Try again later."}
    return {"detail": error} if call.provider == "typesafe" else {"type": "error", "error": error}


_RESPONSE_BUILDERS = {
    "openai": _build_openai_response,
    "anthropic": _build_anthropic_response,
    "typesafe": _build_typesafe_response,
}

if __name__ == "__main__":
    with ModelStub(lambda _: Reply(delay=float(sys.argv[2])), port=int(sys.argv[1])) as stub:
        print(stub.url, flush=True)
        threading.Event().wait()
