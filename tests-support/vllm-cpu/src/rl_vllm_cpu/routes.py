"""Has vLLM's CPU runner return routed experts, through the same connector that its GPU runner calls."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu import standalone_model_runner

_unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
    feature for feature in _unsupported(config) if not feature.startswith("routed-expert")
]


class RoutedRunner(standalone_model_runner.StandaloneCPUModelRunner):  # type: ignore[misc]
    _connector: Any = None
    _pending: Any = None

    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        if self.vllm_config.aux_output_config.enabled:
            self._connector = get_aux_output_connector(self.model, self.vllm_config)
            self._connector.initialize_output_storage(self.kv_cache_config)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        if self._connector:
            self._connector.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample(self, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        output, sampled, rejected = super().sample(hidden_states, input_batch, grammar_output)
        self._pending = self._connector and self._connector.prepare_output(input_batch)
        if self._pending:
            self._pending.enqueue_cpu_copy(sampled.numpy().copy(), rejected.numpy().copy())
        return output, sampled, rejected

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        pending, self._pending = self._pending, None
        if pending:
            output.aux_output_connector_output = pending.process_output()
        return output
