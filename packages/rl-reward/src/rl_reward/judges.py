"""A judge's question and verdict, whatever runs its model."""

import re

from rl_config import JudgeConfig
from rl_config.reward_checks import PLACEHOLDER, placeholders
from rl_reward.records import Sample, Score, asked, text_of
from rl_reward.results import read_one

# In "8/10" and "8 out of 10", the verdict is 8.
_NUMBER = re.compile(r"(?<![\w.])((?:(?<!-)-)?(?:\d++(?:\.\d++)?|\.\d++))(?: ?(?:/|out of) ?\d++(?:\.\d++)?)?")


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        self.config = config
        self.needs = sorted(placeholders(config) - {"prompt", "completion"})
        self._scores = {word.casefold(): score for word, score in config.scores.items()}
        words = "|".join(map(re.escape, sorted(config.scores, key=len, reverse=True)))
        self._pattern = re.compile(config.pattern or (rf"(?i)(?<!\w)(?:{words})(?!\w)" if words else _NUMBER))

    def question(self, sample: Sample) -> str | Score:
        """Or why there is none."""
        messages = asked(sample)
        lines = [text_of(m) if len(messages) == 1 else f"{m['role']}: {text_of(m)}" for m in messages]
        values = {**sample.row, "prompt": "\n\n".join(lines), "completion": sample.completion, "answer": sample.answer}
        for name in self.needs:
            if name not in values or (name == "answer" and sample.answer is None):
                return Score(None, error=f"requires `{name}`, but the row has none")

        def fill(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match["escaped"]
            return "" if (value := values[match["name"]]) is None else str(value)

        return PLACEHOLDER.sub(fill, self.config.prompt or "")

    def verdict(self, reply: str, *, cut: bool) -> Score:
        """`cut`: the reply reached its token limit."""
        # What a reasoning model considers isn't its verdict.
        text = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
        matches = list(self._pattern.finditer(text.replace("\N{MINUS SIGN}", "-")))
        # Nor is whatever number it had got to.
        if matches and (not cut or self.config.pattern or len(matches[-1][0]) == len(text.rstrip("."))):
            found = next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()
            if found.casefold() in self._scores:
                return read_one(self._scores[found.casefold()])
            if number := _NUMBER.fullmatch(found):
                return read_one(float(number[1]))
        limit = f" within judge.max_new_tokens={self.config.max_new_tokens}" if cut else ""
        return Score(None, error=f"gave no verdict{limit}. Its reply ends: {reply[-200:]!r}")
