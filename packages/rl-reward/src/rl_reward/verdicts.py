"""Reads a judge's verdict: one that is marked, or that stands alone. A number or word in passing is none."""

import re
from collections.abc import Iterable, Mapping

NUMBER = r"(?:(?<![\w-])-)?(?:\d++(?:\.\d++)?|\.\d++)"
OUT_OF = r" ?(?:/|out of|of) ?\d++(?:\.\d++)?"
_EMPHASIS = re.compile(r"```\w*|[*`]+|(?<!\w)_+|_+(?!\w)|^#+ |\\text(?:bf)?(?=\{)|\$", re.MULTILINE)
_NUMBER_LABELS = "score|rating|grade|verdict|judge?ment|reward"
_WORD_LABELS = f"{_NUMBER_LABELS}|decision|conclusion|assessment|evaluation|result|label|correctness|correct"
_NOT_OURS = "".join(
    f"(?<!{word} )" for word in ("max", "maximum", "minimum", "highest", "lowest", "perfect", "possible")
)
# As in `Score (1-10): 7` and `"score": "7"`.
_COLON = r"""["']?(?: ?\([^()\n]{0,30}\)| out of \d+)?(?: ?[:=]| is:?| would be| -(?= ))"""
_SENTENCE_START = r"(?:\A|(?<=\n)|(?<=[.!?] ))"
_SENTENCE_END = r"(?=[ \t]*+(?:\Z|\n|[.!](?!\d)))"
# Not a range, a choice, a decimal comma or a count of something.
_NUMBER_END = (
    r"""(?![\d%/:]|[.,]\d| ?[-\N{EN DASH}+*] ?\d| (?:to|or|and) \d)"""
    r"""(?=[ \t]*+(?:\Z|[^\w \t]|(?:points?|stars?|because|since|as|on|for|due|given|based|overall)\b))"""
)
_WORD_END = r"""(?![-/]\w|,? (?:but|or|although|though|wait)\b)(?=[ \t]*+(?:\Z|[^\w \t:?/]|(?:because|since|as)\b))"""


class Verdicts:
    """`scores` gives each verdict that is a word its score. Without any, verdicts are numbers."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = {_plain(word).casefold(): score for word, score in scores.items()}
        numeric = all(re.fullmatch(NUMBER, word) for word in self._scores)
        words = "|".join(map(re.escape, sorted(self._scores, key=len, reverse=True)))
        if numeric:
            value, end, labels = rf"(?P<value>{NUMBER})(?:{OUT_OF})?+", _NUMBER_END, _NUMBER_LABELS
        else:
            value, end, labels = rf"(?P<negated>not )??(?P<value>{words})", _WORD_END, _WORD_LABELS
        # After a line break, `1.` may begin a list.
        after_colon = rf"""(?:[ \t]*+|\s*+(?!\d+\. \w))["'\[(]*+(?:an? )?{value}{end}"""
        final = [rf"\b(?:final|overall|total)[ _](?:{labels}|answer){_COLON}{after_colon}", rf"\boverall:{after_colon}"]
        marked = [
            rf"{_NOT_OURS}(?<![a-z])(?:{labels}){_COLON}{after_colon}",
            rf"\[\[ ?{value} ?\]\]",
            rf"\\boxed\{{+ ?{value} ?\}}",
            rf"<(?P<tag>{labels}|answer|result)>\s*+{value}\s*+</(?P=tag)>",
            rf"\[result\]\s*+{value}{end}",
        ]
        lone = [rf"""\A["'\[(]*{value}["'\])]*[.!]?(?:[ \t]*+(?:\Z|\n)| [-\N{{EN DASH}}\N{{EM DASH}}] (?!\d))"""]
        lone += [rf"[^:=\s]\s*\n\s*{value}[.!]?\Z"]
        if numeric:
            thing = r"(?:(?:it|this|that|(?:the|this) (?:\w+'s )?\w+) )?"
            amount = rf"(?:as |at )?(?:an? )?(?:(?:final |overall )?(?:{labels}) of )?{value}{end}"
            lone += [
                rf"\bI(?: would| will|'d|'ll)? (?:rate|give|score|assign|award) {thing}{amount}",
                rf"(?<!not )(?<!n't )(?<!would )\b(?:deserves|earns|merits) {amount}",
                rf"{_SENTENCE_START}(?={NUMBER}{OUT_OF}){value}{_SENTENCE_END}",
            ]
        else:
            subject = (
                r"(?:(?:so|thus|therefore|hence|overall),? )?the (?:\w+'s )?(?:reply|response|solution|completion)"
            )
            lone += [
                rf"\A{value}{end}(?=[.,;!])",
                rf"{_SENTENCE_START}(?:an? |answer: )?{value}[.!]?\Z",
                rf"{_SENTENCE_START}{subject} is {value}{_SENTENCE_END}",
            ]
        self._ranks = [[re.compile(form, re.IGNORECASE) for form in rank] for rank in (final, marked, lone)]
        self._alone = re.compile(rf"{value}\.?", re.IGNORECASE)

    def read(self, reply: str, *, cut: bool) -> float | None:
        """None if there is no verdict, or if the clearest ones disagree. A `cut` reply must be nothing but one."""
        text = _plain(reply)
        if cut:
            return self._agreed(filter(None, [self._alone.fullmatch(text)]))
        for forms in self._ranks:
            if found := [match for form in forms for match in form.finditer(text)]:
                return self._agreed(found)
        return None

    def _agreed(self, found: Iterable[re.Match[str]]) -> float | None:
        scores = set(map(self._score, found))
        return scores.pop() if len(scores) == 1 else None

    def _score(self, found: re.Match[str]) -> float | None:
        if not self._scores:
            return float(found["value"])
        score = self._scores.get(found["value"].casefold())
        if found.groupdict().get("negated"):
            others = set(self._scores.values()) - {score}
            return others.pop() if len(others) == 1 else None
        return score


def _plain(text: str) -> str:
    return _EMPHASIS.sub("", text).replace("\N{MINUS SIGN}", "-").replace("\N{FULLWIDTH COLON}", ":").strip()
