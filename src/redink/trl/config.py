"""The arguments of TRL 1.20's GRPOConfig, with its defaults, on transformers' TrainingArguments."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments

from redink.core.errors import InputError
from redink.parallel.launch import launched_processes
from redink.trl.support import refuse_unsupported


@dataclass
class GRPOConfig(TrainingArguments):
    """docs/trl.md says which arguments are honoured, which change nothing, and which are refused."""

    # Those that may be given as JSON text.
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "generation_kwargs",
        "chat_template_kwargs",
    ]

    # transformers' own, with other defaults.
    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None
    remove_unused_columns: bool | None = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False

    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    shuffle_dataset: bool | None = True

    max_completion_length: int | None = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    max_tool_calling_iterations: int | None = None

    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"  # or a bool

    loss_type: str = "dapo"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    mask_truncated_completions: bool = False
    off_policy_mask_threshold: float | None = None
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None
    use_transformers_paged: bool = False
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: int | str | None = "auto"

    # Gone from TRL or transformers, but still in many scripts.
    max_prompt_length: int | None = None
    warmup_ratio: float | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool = False
    save_safetensors: bool = True
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_max_model_len: int | None = None
    use_liger_loss: bool = False
    wandb_log_unique_prompts: bool = False

    def __post_init__(self) -> None:
        refuse_unsupported(self, GRPOConfig)  # first, since transformers would start DeepSpeed
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        if self.gradient_checkpointing is None and getattr(self, "activation_checkpointing", None) is None:
            has_new_name = hasattr(self, "activation_checkpointing")
            setattr(self, "activation_checkpointing" if has_new_name else "gradient_checkpointing", True)
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        self.report_to: Any = self.report_to or "none"
        self.warmup_steps: float = self.warmup_steps or self.warmup_ratio or 0
        super().__post_init__()

        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0
        if self.generation_batch_size and self.steps_per_generation:
            raise InputError("Both generation_batch_size and steps_per_generation are set. Keep one.")
        micro = self.per_device_train_batch_size * launched_processes()
        if self.generation_batch_size is None:
            micro_batches = self.steps_per_generation or self.gradient_accumulation_steps
            self.generation_batch_size = micro * micro_batches
        self.steps_per_generation = self.generation_batch_size // micro
        self.settle()

    def settle(self) -> None:
        """Also called before training, since a script may have changed the arguments."""
        refuse_unsupported(self, GRPOConfig)
        names: dict[object, str] = {True: "group", False: "none"}
        self.scale_rewards = names.get(self.scale_rewards, self.scale_rewards)
        size, micro = self.generation_batch_size or 0, self.per_device_train_batch_size * launched_processes()
        if self.num_generations < 2:
            raise InputError("GRPO compares the completions of one prompt. Set num_generations to 2 or more.")
        if size % micro or size % self.num_generations:
            raise InputError(
                f"generation_batch_size is {size}, and must be divisible by "
                f"num_generations ({self.num_generations}) and by per_device_train_batch_size times the "
                f"processes ({micro}). By default it is the latter times gradient_accumulation_steps."
            )
        if size // micro != self.steps_per_generation:
            raise InputError(
                "per_device_train_batch_size, steps_per_generation or generation_batch_size was changed "
                "after GRPOConfig was made, and they no longer agree. Pass the new value to GRPOConfig."
            )
