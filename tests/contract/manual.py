"""The manual's pages, and a parser for the shell commands in them that call the service."""

import re
import subprocess
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
PAGE_PATHS = {
    path.stem.lower(): path
    for path in [PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md")]
}

_DEFAULT_ADDRESS = re.compile(r"(http://)?(127\.0\.0\.1|localhost):8000")
_SHELL_BLOCK = re.compile(r"^ *```(?:sh|bash|shell)\n(.*?)^ *```", re.M | re.S)
_FUNCTION_DEFINITION = re.compile(r"^\s*(\w+)\(\)")


def extract_curl_commands(markdown):
    """Return the commands that call the service with curl, directly or through a shell function.

    The default address is replaced with `$EVALR_URL`.
    """
    function_names, curl_commands = [], []
    for block in _SHELL_BLOCK.findall(markdown):
        for command in _split_commands(_DEFAULT_ADDRESS.sub("$EVALR_URL", block)):
            if command.lstrip().startswith("#"):
                continue
            calls_curl = re.search(r"\bcurl\b", command) and "$EVALR_URL" in command
            calls_function = any(
                re.search(rf"(^|[(|{{])\s*{name} ", command) for name in function_names
            )
            if calls_curl or calls_function:
                function_names += _FUNCTION_DEFINITION.findall(command)
                curl_commands.append(command)
    return curl_commands


def _split_commands(block):
    command = ""
    for line in block.splitlines(keepends=True):
        command += line
        if not line.endswith("\\\n") and _is_complete_command(command):
            yield command
            command = ""
    assert not command, f"The shell block ends with an incomplete command: {command}"


def _is_complete_command(command):
    syntax_check = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
    return syntax_check.returncode == 0 and not syntax_check.stderr
