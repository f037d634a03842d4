"""A task set of verifiers for the tests. A task's `kind` says what it does. As a program it serves its tool."""

import asyncio
import contextlib
import itertools
import os

import verifiers.v1 as vf
from verifiers.v1.configs import client
from verifiers.v1.judges.decision import DecisionJudge, DecisionJudgeConfig

__all__ = ["Words", "WordsEnv"]

# A server of the test's own stands in for the vendor's.
client.PRIME_INFERENCE_HOST = "localhost"


class Data(vf.TaskData):
    kind: str
    word: str = "yes"


class Config(vf.TasksetConfig):
    kinds: list[str] = ["plain"]  # noqa: RUF012
    tools: bool = False


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "words"

    @vf.tool
    def whoami(self) -> str:
        """Gives the server's process id."""
        return str(os.getpid())


class Word(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def says_it(self, trace) -> float:
        return float(trace.last_reply.endswith(self.data.word))

    @vf.metric
    async def misbehaves(self, trace, runtime=None) -> float:
        match self.data.kind:
            case "raises":
                raise ValueError("no verdict")
            case "slow":
                await asyncio.sleep(60)
            case "unreachable":
                raise ConnectionRefusedError("its grader is away")
            case "command":
                with contextlib.suppress(Exception):
                    await runtime.run(["touch", os.environ["TESTS_FILE"]], {})
            case "judged":
                judge = DecisionJudge(DecisionJudgeConfig(base_url=os.environ["TESTS_JUDGE"], api_key_var="TESTS_NONE"))
                await judge.score(self.data, trace)
        return 0.5


class OtherWord(Word):
    pass


class Words(vf.Taskset[Word, Config]):
    INFINITE = True

    def load(self):
        extras = {"image": {"image": "none"}, "slow": {"timeout": {"scoring": 0.1}}}
        for kind in itertools.cycle(self.config.kinds):
            data = Data(prompt="Say yes.", system_prompt="Be brief.", kind=kind, **extras.get(kind, {}))
            yield (OtherWord if kind == "subclass" else Word)(data, self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())] if config.tools else []


class EnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class WordsEnv(vf.Env[EnvConfig]):
    async def run(self, task, agents):
        if task.data.kind != "dialogue":
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task.with_data(prompt=None)) as interaction:
            await interaction.turn("Ready?")
            await interaction.turn("Say yes.")


if __name__ == "__main__":
    Tools.run()
