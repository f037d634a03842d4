"""Reads a judge's verdict: one that is marked, or that stands alone. A number or word in passing is none."""

import re
from collections.abc import Iterable, Mapping

NUMBER = r"(?:(?<![\w-])-)?(?:\d++(?:\.\d++)?|\.\d++)"
OUT_OF = r" ?(?:/|out of|of) ?\d++(?:\.\d++)?"
_EMPHASIS = re.compile(r"```\w*|[*`]+|(?<!\w)_+|_+(?!\w)|^#+ |\\text(?:bf)?(?=\{)|\$", re.MULTILINE)
_NUMBER_LABELS = "score|rating|grade|verdict|judge?ment|reward"
_WORD_LABELS = f"{_NUMBER_LABELS}|decision|conclusion|assessment|evaluation|result|label|correctness|correct"
_NOT_OURS = "".join(
    f"(?<!{word}[ _])" for word in "max maximum min minimum highest lowest perfect possible confidence".split()
)
# `Result: correct` is a verdict, but `the result is correct` may speak of one step.
_IS = "".join(f"(?<!{word})" for word in ("result", "conclusion", "evaluation", "label")) + "(?: is:?| would be)"
# As in `Score (1-10): 7`, `"score": "7"` and `| Score | 7 |`.
_COLON = rf"""["']?(?: ?\([^()\n]{{0,30}}\)| out of \d+)?(?: ?[:=]|{_IS}| -(?= )| ++\|)"""
_SENTENCE_START = r"(?:\A|(?<=\n)|(?<=[.!?] ))"
_SENTENCE_END = r"(?=[ \t]*+(?:\Z|\n|[.!](?!\d)))"
# Not a range, a choice, a decimal comma or a count of something.
_NUMBER_END = (
    r"""(?![\d%/:]|[.,]\d| ?(?:[-\N{EN DASH}+*→]|->) ?\d| (?:to|or|and) \d)"""
    r"""(?=[ \t]*+(?:\Z|[^\w \t]|(?:points?|stars?|because|since|as|on|for|due|given|based|overall)\b))"""
)
_WORD_END = r"""(?![-/]\w|,? (?:but|or|although|though|wait)\b)(?=[ \t]*+(?:\Z|[^\w \t:?/]|(?:because|since|as)\b))"""
_SENTENCE_BREAK = re.compile(r"""[.!?]["')]?\s|\n""")
# What shows, just before a verdict, that the judge only quotes it or doubts it.
_REPORTED = re.compile(
    r"(?i)\b(?:says?|said|claims?|claimed|writes|wrote|states|(?:ends|begins|starts) with|asks for|demands|doubt"
    r"""|(?:not|don't|can't) (?:think|believe|sure))\b:?[^.,;:!?\n]*+\Z|\w ["'\u201c\u2018](?:\w+ )?\Z"""
)
_CONDITION = re.compile(r"(?i)\b(?:if|whether|unless)\b|\b(?:an?|any) \w+ (?:reply|response|answer|solution)")
# A box or an answer tag among such words holds the problem's answer, and no verdict.
_OF_THE_PROBLEM = re.compile(r"(?i)\b(?:reply|response|student|model|assistant|solution|reference|expected|gives)\b")
_ANSWER = re.compile(r"(?i)\b(?:answer|result)\b")
_CONTEXT = 200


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
        after_colon = rf"""(?:[ \t]*+|\s*+(?!\d+\. \w))["'\[(]*+(?:[✅❌✓✔✗]\ufe0f? ?)?(?:an? )?{value}{end}"""
        final = [rf"\b(?:final|overall|total)[ _](?:{labels}){_COLON}{after_colon}", rf"\boverall:{after_colon}"]
        marked = [
            rf"{_NOT_OURS}(?<![a-z])(?:{labels}){_COLON}{after_colon}",
            rf"\[\[ ?{value} ?\]\]",
            rf"(?P<box>\\boxed)\{{+ ?{value} ?\}}",
            rf"<(?P<tag>{labels}|(?P<box>answer|result))>\s*+{value}\s*+</(?P=tag)>",
            rf"\[result\]\s*+{value}{end}",
        ]
        lone = [rf"""\A["'\[(]*{value}["'\])]*[.!]?(?:[ \t]*+(?:\Z|\n)| [-\N{{EN DASH}}\N{{EM DASH}}] (?!\d))"""]
        lone += [rf"(?<=[^:=\s])(?<! is)(?<! be)\s*\n\s*{value}[.!]?\Z", rf"\A(?:final )?answer:\s*+{value}[.!]?\Z"]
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
                rf"{_SENTENCE_START}(?:an? |(?:final )?answer:\s*+)?{value}[.!]?\Z",
                rf"{_SENTENCE_START}{subject} is {value}{_SENTENCE_END}",
            ]
        self._ranks = [[re.compile(form, re.IGNORECASE) for form in rank] for rank in (final, marked, lone)]
        self._numeric = numeric
        self._alone = re.compile(rf"{value}\.?", re.IGNORECASE)

    def read(self, reply: str, *, cut: bool) -> float | None:
        """None if there is no verdict, or if the clearest ones disagree. A `cut` reply must be nothing but one."""
        text = _plain(reply)
        if cut:
            return self._agreed(filter(None, [self._alone.fullmatch(text)]))
        final, marked, lone = (
            [match for form in forms for match in form.finditer(text) if self._is_own(match)] for forms in self._ranks
        )
        if marked and not final:
            # The marked one may be for a part, if the reply closes with another.
            return self._agreed(marked + [match for match in lone if match.end() >= len(text) - 1])
        return self._agreed(final or lone)

    def _is_own(self, found: re.Match[str]) -> bool:
        """Whether it is the judge's verdict, and not one that it quotes or supposes, or the problem's answer."""
        text, end = found.string, found.end()
        start = end - len(found[0].lstrip())
        before = _SENTENCE_BREAK.split(text[max(start - _CONTEXT, 0) : start])[-1]
        after = _SENTENCE_BREAK.split(text[end : end + _CONTEXT])[0]
        if found.groupdict().get("box"):
            return not (_OF_THE_PROBLEM.search(before + after) or (self._numeric and _ANSWER.search(before)))
        is_key = re.match(r"""\w+["']""", found[0])
        is_prose = re.search(r"(?i)\b(?:is|be|I|deserves|earns|merits)\b", found[0])
        return bool(is_key) or not (_REPORTED.search(before) or (is_prose and _CONDITION.search(before + after)))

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
