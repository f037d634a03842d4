"""The reader of scripts, against Bash itself."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_config import ConfigError
from rl_trainer.commands.from_verl.shell import known, read_script

ENVIRONMENT = {"GIVEN": "a b", "EMPTY": ""}
SCRIPTS = r"""
show a.b="['$GIVEN/x', \"y\"]" $GIVEN "$EMPTY" $EMPTY $UNSET '$GIVEN' a\ b x#y "$@" $'a\tb' # It's a comment.
---
root=/m; a=${M:-"${root}/s"}; b=${EMPTY-no}; c=${EMPTY:=set}; show $a/$c-d.e "$b" ${GIVEN:+k=1} ${UNSET:+k=2} $EMPTY
---
p=2 q=3; n=${N:-$(((p + q) * 2))}; show $n $((-7 / p)) $((-7 % p)) $(( 2 ** q )) $((p < q && $q > 1)) $((n<<1))
---
A=(x=1 "y=2 3"  # It's the first.
   z=$GIVEN
); A+=(w); B=(); show "${A[@]}" "${B[@]}" ${A[1]} "${A[*]}" ${#A[@]} $A pre"${A[@]}"post
---
S="a=1 \
   b=2"; S+=" c=3"; T='x'\
'y'; show $S \
  $T 2>&1
---
n=1; if [ "$GIVEN" = x ]; then n=2; elif [ -z "$UNSET" -a ! 3 -lt 2 ]; then n=3; else n=4; fi; show $n
---
[[ $GIVEN == a* && ( -n $EMPTY || $GIVEN != "a*" ) ]] && n=1 || n=2; (( n % 2 )) && m=odd; ! true || m=no; show $n $m
---
case "$GIVEN" in x | y) n=1 ;; "a*") n=2;; a*) n=3; case q in (*) m=4;; esac ;; *) exit 1 ;; esac; show $n $m
---
L=(); for s in a b c d; do [ $s = b ] && continue; L+=("$s"); if [ $s = c ]; then break; fi; done; show "${L[@]}"
---
n=1; f() { local n=$1; shift; m="$n$*"; return 1; }; f 2 3 4 || k=5; (n=9); n=7 true; show $n $m $k
---
function go { show "$@" "$(echo a; echo b >/dev/null)"; }; export X=1; unset GIVEN; go $X "${GIVEN:-gone}"
---
m=Org/Big-7B.v1; show ${m##*/} ${m%.*} ${m%%-*} ${m#*g} ${m//B/_} ${m,,} $(basename $m) `dirname $m`
---
: > /dev/null << END
It's not run: show no
END
while [ $# -gt 0 ]; do n=1; shift; done; command="show a=${n:-0}"; eval "$command"
""".split("---")


def arguments(script):
    (words,) = (words[1:] for _, words in read_script(script, ENVIRONMENT).commands if words[0] == "show")
    return [known(word) for word in words]


def from_bash(script):
    command = ["/bin/bash", "--norc", "-c", f"show() {{ printf '%s\\0' \"$@\"; }}\n{script}"]
    return subprocess.check_output(command, env=ENVIRONMENT, text=True, stdin=subprocess.DEVNULL).split("\0")[:-1]


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_the_arguments_are_those_of_bash(script):
    assert arguments(script) == from_bash(script)


OPERANDS = st.sampled_from(["1", "2", "7", "n", "$n", "(-3)"])
EXPRESSIONS = st.recursive(
    OPERANDS,
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map(" ".join)
        | st.tuples(inner, st.sampled_from("/%"), OPERANDS).map(" ".join)
        | inner.map("({})".format)
    ),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(st.lists(EXPRESSIONS, min_size=10, max_size=10))
def test_arithmetic_is_that_of_bash(expressions):
    script = "n=5; show " + " ".join(f"$(({expression}))" for expression in expressions)
    assert arguments(script) == from_bash(script)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a=1 b=1; if probe; then a=2; b=1; fi; show $a $b", [None, "1"]),
        ("a=1; if probe; then a=2; exit; fi; probe || exit 1; show $a", ["1"]),
        ("A=(x); probe && A+=(y); A+=(z); show ${A[@]}", ["x", None, "z"]),
        ("case $(probe) in a) n=1 m=1;; *) n=2 m=1;; esac; show $n $m", [None, "1"]),
        ("a=1; f() { probe && return; a=2; }; f; b=3; show $a $b", [None, "3"]),
        ("a=1 b=1; while probe; do a=$b; b=2; done; show $a", [None]),
        ("a=1 b=1 c=1 d=1; ((a++)); let b+=1; read c; for d in *; do :; done; show $a $b $c $d", [None] * 4),
        ("a=$(echo 1 | wc -l); show ${a:-2} $((1 / 0)) $((9 ** 9 ** 9)) ${a:1:2}", [None] * 4),
    ],
)
def test_what_only_a_run_would_tell_is_unknown(script, expected):
    assert arguments(script) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a=1\nif true; then a=2\n", "line 3: expected `fi`"),
        ("a=(1 2", "end of an array"),
        ("f() { f; }; f", "too deeply"),
        ("a=x;" + "a=$a$a;" * 30, "longer than 1 MiB"),
        ("for a in 1 2 3 4 5 6 7 8 9; do " * 9 + ":" + "; done" * 9, "20,000 steps"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_or_endless_script_is_refused(script, expected):
    with pytest.raises(ConfigError, match=expected):
        read_script(script, {})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"$(){}[]'\"`\\;&|<>#\n =a1", "if ", "case ", "for ", " in ", "[[ ", "<<", ":-"])))
def test_any_text_is_read_or_refused(pieces):
    try:
        commands = read_script("".join(pieces), {}).commands
    except ConfigError as error:
        outcome = "verl script" in str(error)
    else:
        outcome = all(words for _, words in commands)
    assert outcome
