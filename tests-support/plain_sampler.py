"""Samplers as another package would write them, with public names alone. `install` registers them."""

import asyncio

import torch
from transformers import AutoModelForCausalLM

from rl_rollout import Generation, SamplerCapabilities, SamplerWorker


class Plain(SamplerWorker):
    """Plain transformers, one token at a time and without a cache."""

    capabilities = SamplerCapabilities(in_process=True, sleeps=True)

    def start(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.plan.serving.model.path).to(self.device.place)
        self.version, self.aborts, self.asleep = 0, 0, False

    async def serve(self, request):
        assert not self.asleep
        params, aborts, ids, logprobs = request.params, self.aborts, [], []
        if params.top_p < 1 or params.top_k or params.min_p or params.stop:
            raise ValueError("This sampler has no top_p, top_k, min_p or stop.")
        generator, reason = torch.Generator().manual_seed(request.seed % 2**63), "length"
        for _ in range(params.max_new_tokens):
            context = torch.tensor([[*request.prompt_ids, *request.history, *ids]], device=self.device.place)
            with torch.no_grad():
                scores = (self.model(context).logits[0, -1].cpu() / (params.temperature or 1)).log_softmax(-1)
            token = torch.multinomial(scores.exp(), 1, generator=generator) if params.temperature else scores.argmax()
            ids.append(int(token))
            logprobs.append(float(scores[token]))
            if ids[-1] in (self.model.config.eos_token_id, *params.stop_ids):
                reason = "stop"
                break
            await asyncio.sleep(0)
            if aborts != self.aborts:
                reason = "abort"
                break
        return Generation(ids, logprobs, reason, [(0, self.version)])

    def load_weights(self, weights, version):
        parameters = self.model.state_dict()
        for name, weight in weights:
            parameters[name].copy_(weight)
        self.version = version

    async def abort(self):
        self.aborts += 1

    async def sleep(self, keep_weights):
        self.asleep = True
        self.model.to("cpu")

    async def wake(self):
        self.asleep = False
        self.model.to(self.device.place)


class Apart(Plain):
    capabilities = SamplerCapabilities(sleeps=True)


class Sleepless(Plain):
    capabilities = SamplerCapabilities(in_process=True)


class Unrelated:
    capabilities = SamplerCapabilities()


def install(folder, monkeypatch):
    """Leaves what installing a package would: its entry points."""
    targets = {name.lower(): f"plain_sampler:{name}" for name in ("Plain", "Apart", "Sleepless", "Unrelated")}
    targets |= {"undeclared": "plain_sampler:install", "broken": "plain_sampler_absent:Plain"}
    (package := folder / "site" / "plain_sampler-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: plain-sampler\nVersion: 1\n")
    lines = [f"{name} = {target}\n" for name, target in targets.items()]
    (package / "entry_points.txt").write_text("".join(["[rl_rollout.backends]\n", *lines]))
    monkeypatch.syspath_prepend(package.parent)
