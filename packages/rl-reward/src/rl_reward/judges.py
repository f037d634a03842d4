"""A judge's question and verdict, whatever runs its model."""

import re

from rl_config import JudgeConfig
from rl_config.checks import PLACEHOLDER, placeholders
from rl_config.support.redaction import redacted
from rl_config.support.thinking import split_thinking
from rl_reward.records import Sample, Score, asked, parts_of, text_of
from rl_reward.results import read_one
from rl_reward.verdicts import NUMBER, OUT_OF, Verdicts

# In "8/10" and "8 out of 10", the verdict is 8.
_NUMBER = re.compile(rf"({NUMBER})(?:{OUT_OF})?")


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        self.config = config
        self.needs = sorted(placeholders(config) - {"prompt", "completion", "thinking", "reply", "truncated"})
        self._scores = {word.casefold(): score for word, score in config.scores.items()}
        self._verdicts = Verdicts(config.scores)

    def question(self, sample: Sample) -> str | Score:
        """Or why there is none."""
        messages = asked(sample)
        lines = [text_of(m) if len(messages) == 1 else f"{m['role']}: {text_of(m)}" for m in messages]
        standard = {"prompt": "\n\n".join(lines), "completion": sample.completion, "answer": sample.answer}
        values = {**parts_of(sample), **sample.row, **standard}
        for name in self.needs:
            if name not in values or (name == "answer" and (sample.answer is None or not str(sample.answer).strip())):
                return Score(None, error=f"requires `{name}`, but the row has none")

        def fill(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match["escaped"]
            return "" if (value := values[match["name"]]) is None else str(value)

        return PLACEHOLDER.sub(fill, self.config.prompt or "")

    def verdict(self, reply: str, *, cut: bool) -> Score:
        """`cut`: the reply reached its token limit."""
        text = split_thinking(reply).reply.strip()
        value = self._matched(text, cut) if self.config.pattern else self._verdicts.read(text, cut=cut)
        if value is not None and (score := read_one(value)).reward is not None:
            return score
        limit = f" within judge.max_new_tokens={self.config.max_new_tokens}" if cut else ""
        example = next(iter(self.config.scores), 7)
        advice = "" if cut or self.config.pattern else f" Ask it to end with one line such as `Verdict: {example}`."
        return Score(None, error=f"gave no verdict{limit}.{advice} Its reply ends: {redacted(reply)[-200:]!r}")

    def _matched(self, text: str, cut: bool) -> float | None:
        if not (matches := list(re.finditer(self.config.pattern or "", text.replace("\N{MINUS SIGN}", "-")))):
            return None
        last = matches[-1]
        group = next((number for number, held in enumerate(last.groups(), 1) if held is not None), 0)
        found = last[group].strip()
        if found.casefold() in self._scores:
            return self._scores[found.casefold()]
        # "Score: 1" may be the start of "Score: 10".
        may_go_on = cut and last.end(group) == len(text) and last.start(group) > 0
        return float(number[1]) if (number := _NUMBER.fullmatch(found)) and not may_go_on else None
