"""verifiers' `null` harness, a chat with the task's tools, run inside this process.

The library's own installs packages from a registry, and starts a process for each turn of the user.
"""

import argparse
import types
from contextlib import AsyncExitStack
from typing import Any

import httpx
import openai
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import InterceptionError
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]

# Its modules work only when they are joined into one, as in this source.
_program: Any = types.ModuleType("verifiers_chat_program")
exec(CHAT_PROGRAM_SOURCE, vars(_program))


class ChatHarness(NullHarness):  # type: ignore[misc]
    async def setup(self, runtime: Any) -> None:
        """It has nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or [])
        options = argparse.Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        async with AsyncExitStack() as stack:
            # It talks plain HTTP on loopback, and loading certificates would take longer than a short episode.
            http: Any = await stack.enter_async_context(httpx.AsyncClient(timeout=None, verify=False, trust_env=False))
            client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http)
            servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            tools, dispatch, connections = await _program.connect_mcp({"mcpServers": servers}, stack)
            chat = _program.Compactor(client, ctx.model, tools, False, None)
            try:
                await _program.run_chat_loop(options, chat, messages, dispatch, connections, http)
            except SystemExit as error:
                raise InterceptionError(str(error.__cause__)) from None
        return ProgramResult(exit_code=0, stdout="", stderr="")
