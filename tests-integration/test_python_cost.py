"""How much Python a step runs for each token. On a GPU, that is time in which the device waits."""

import tiny
from line_counts import counting_by_line, counting_lines
from rl_trainer import Session

PROMPTS, SAMPLES = 512, 8
# Far apart, since the event loop's turns for a sample's reward vary with timing, by some 30 lines.
SHORT, LONG = 4, 100


def test_a_whole_step_runs_at_most_two_lines_for_each_further_token(run, project, monkeypatch):
    # Without a stop token, each response has its full length.
    model = tiny.save_model(project / "endless", eos_token_id=None, num_hidden_layers=1)
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tokenizer.chat_template = None
    (project / "endless" / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(model)
    rows, steps = [{"prompt": f"row {number}"} for number in range(PROMPTS)], Session.steps

    def train(prompts, tokens, counting):
        """What `counting` gives for the run's one step."""
        counted = []

        def counted_steps(session):
            with counting() as result:
                counted.append(result)
                yield from steps(session)

        monkeypatch.setattr(Session, "steps", counted_steps)
        sizes = [f"trainer.prompts_per_step={prompts}", f"rollout.samples_per_prompt={SAMPLES}"]
        sizes += [f"rollout.max_new_tokens={tokens}", "trainer.steps=1", "data.val=[]"]
        line = run(f"model.path={model}", *sizes, name=f"{prompts} of {tokens}", train_rows=rows)[-1]
        assert line["response/length"] == tokens
        assert line["actor/trained_samples"] > 0.9 * prompts * SAMPLES
        return counted[0]

    def worst_lines(prompts=32):
        short, long = (train(prompts, tokens, counting_by_line) for tokens in (SHORT, LONG))
        further = prompts * SAMPLES * (LONG - SHORT)
        return "\n".join(f"{count / further:.3f} {place}" for place, count in (long - short).most_common(25))

    train(2, LONG, counting_lines)  # What is imported or built on first use would count for one length alone.
    short, long = (train(PROMPTS, tokens, counting_lines)() for tokens in (SHORT, LONG))
    each = (long - short) / (PROMPTS * SAMPLES * (LONG - SHORT))
    print(f"{each:.2f} lines for each further token, and {short / (PROMPTS * SAMPLES):.0f} for a sample of {SHORT}")
    assert 0 < each <= 2, f"In a smaller step, the lines that run most for each further token are:\n{worst_lines()}"
