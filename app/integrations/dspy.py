"""Makes DSPy send its prompts through the service's own model client. It is slow to import.

DSPy's own adapters repair broken JSON, accept the first object anywhere in a response, and turn
markers in the judged text into images and files. The classes here do none of that.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import dspy
from dspy.lm15 import Message, Response, TextPart, Usage

from app.integrations.models.chat import ChatRequest

SIGNATURE_NAMES = frozenset(
    {"fields", "input_fields", "instructions", "output_fields", "reasoning"}
)
"""Names that a field of a DSPy signature cannot have."""

CALL_ARGUMENT_NAMES = frozenset({"config", "demos", "lm", "new_signature", "self", "signature"})
"""Keyword arguments that a DSPy program consumes itself, so an input field cannot have them."""

type SendPrompt = Callable[[ChatRequest], Awaitable[str]]
type Signature = Any
"""A subclass of `dspy.Signature`."""


class ChatModel(dspy.BaseLM):
    """A DSPy language model that delegates to `send_prompt`, with no cache, history or retries.

    A synchronous call, such as GEPA makes from its thread, needs the `loop` to run it on.
    """

    def __init__(
        self, name: str, send_prompt: SendPrompt, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        super().__init__(name, cache=False, num_retries=0)
        self.send_prompt = send_prompt
        self.loop = loop

    def send_prompt_from_thread(self, prompt: ChatRequest) -> str:
        """Run `send_prompt` on `loop`, and block this thread until it returns."""

        async def send_on_loop() -> str:
            return await self.send_prompt(prompt)

        assert self.loop is not None
        return asyncio.run_coroutine_threadsafe(send_on_loop(), self.loop).result()


class ReflectionModel(ChatModel):
    """A `ChatModel` for DSPy's own JSON adapter, through which GEPA requests new instructions."""

    @property
    def supported_params(self) -> set[str]:
        """The request options that DSPy may use."""
        return {"response_format"}

    @property
    def supports_response_schema(self) -> bool:
        """Whether DSPy may send a response schema."""
        return True

    def __call__(self, prompt: Any = None, **_options: Any) -> Response:
        """Send only the text of `prompt`, since DSPy turns markers in examples into files."""
        parts = [part for message in prompt.messages for part in message.parts]
        text = "\n".join(part.text for part in parts if isinstance(part, TextPart))
        schema = prompt.config.response_format["schema"]
        content = self.send_prompt_from_thread(ChatRequest(text, prompt.system, schema))
        return Response(None, self.model, Message.assistant(content), "stop", Usage())


class _PromptTemplate(NamedTuple):
    system_message: str
    output_requirements: str


class ChatAdapter(dspy.JSONAdapter):
    """Formats DSPy's JSON prompt for a `ChatModel`, and leaves parsing to `parse_response`."""

    def __init__(
        self,
        *,
        schema: dict[str, Any],
        temperature: float | None,
        system_suffix: str,
        parse_response: Callable[[str], dict[str, Any]],
    ) -> None:
        super().__init__()
        self._schema = schema
        self._temperature = temperature
        self._system_suffix = system_suffix
        self._parse_response = parse_response
        self._templates = WeakKeyDictionary[Signature, _PromptTemplate]()

    def get_system_message(self, program: dspy.Module) -> str:
        """Return the system message of a program that has one predictor."""
        (_, predictor), *_ = program.named_predictors()
        return self._get_template(predictor.signature).system_message

    def __call__(
        self, lm: Any, lm_kwargs: Any, signature: Signature, demos: Any, inputs: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Send the prompt for `inputs` from a thread, and return the parsed response."""
        prompt = self._build_prompt(signature, inputs)
        return [self._parse_response(lm.send_prompt_from_thread(prompt))]

    async def acall(
        self, lm: Any, lm_kwargs: Any, signature: Signature, demos: Any, inputs: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Send the prompt for `inputs`, and return the parsed response."""
        prompt = self._build_prompt(signature, inputs)
        return [self._parse_response(await lm.send_prompt(prompt))]

    def _get_template(self, signature: Signature) -> _PromptTemplate:
        """Return the text around the inputs, cached since it takes more CPU time than a call."""
        if signature not in self._templates:
            self._templates[signature] = _PromptTemplate(
                f"{self.format_system_message(signature)}\n\n{self._system_suffix}",
                self.user_message_output_requirements(signature),
            )
        return self._templates[signature]

    def _build_prompt(self, signature: Signature, inputs: dict[str, Any]) -> ChatRequest:
        """Build the chat request for `inputs`, with DSPy's field markers escaped in their text."""
        template = self._get_template(signature)
        # Escape DSPy's field marker, so that judged text cannot start a field of its own.
        sections = [
            f"[[ ## {name} ## ]]\n{text.replace('[[ ##', '[ [ ##')}"
            for name, text in inputs.items()
        ]
        text = "\n\n".join([*sections, template.output_requirements])
        return ChatRequest(text, template.system_message, self._schema, self._temperature)
