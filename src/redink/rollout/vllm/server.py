"""A run's vLLM server: checking its settings, and giving it the policy's weights."""

import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from torch import distributed

from redink.config import Config, VllmConfig
from redink.errors import InputError, RedinkError
from redink.model.policy import Policy
from redink.rollout.vllm.client import Client, Refused
from redink.rollout.vllm.sampler import PLAIN_SAMPLING, ServerSampler
from redink.runs.files import writing

_FOR_ADAPTERS = (
    "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least "
    "lora.rank, and set vllm.folder to a folder that it can read."
)
_FOR_ALL_WEIGHTS = (
    """Start it with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend": "nccl"}'."""
)


class Server:
    def __init__(self, config: Config, settings: VllmConfig) -> None:
        self._config, self._settings = config, settings
        self._client = Client(settings)
        self._base = ""
        self._adapter: Path | None = None  # whose name is its name on the server
        self._engine: Any = None
        self.is_probed = False
        self.context_length: int | None = None
        self.busy_with: Future[Any] | None = None  # sampling that needs the weights which it has now

    def check(self) -> None:
        client = self._client
        listed = client.get("/v1/models")
        bases = [model for model in listed.get("data", ()) if not model.get("parent")]
        if not bases:
            raise InputError(f"{client.url} lists no model. Set vllm.url to a vLLM server.")
        self._base, self.context_length = bases[0]["id"], bases[0].get("max_model_len")
        # The only token left by top_k=1 is certain, in log-probs that take the sampling settings in.
        probe = {"model": self._base, "prompt": [0], "max_tokens": 1, "temperature": 1.0, "top_k": 1}
        if client.complete(PLAIN_SAMPLING | probe)[1][0] < -1e-4:
            raise InputError(
                f"{client.url} gives log-probs that ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if self._config.lora is None:
            self._check_transfer()

    def _check_transfer(self) -> None:
        settings: dict[str, Any] = {}
        with suppress(Refused):
            settings = self._client.get("/server_info?config_format=json")["vllm_config"]
        if (settings.get("weight_transfer_config") or {}).get("backend") != "nccl":
            raise InputError(f"{self._client.url} cannot take new weights. {_FOR_ALL_WEIGHTS}")
        if find_spec("vllm") is None:
            raise InputError(
                "All weights are sent by vLLM's own library. Install the server's version here too."
            )

    def sampler(self, model: str) -> ServerSampler:
        return ServerSampler(self._client, model, self._config.prompt.stop, self._settings.requests)

    def publish(self, policy: Policy) -> str:
        """Give the server the policy as it is now, and return the name to sample it by."""
        if self.busy_with:
            wait([self.busy_with])
        if policy.peft is None:
            workers = self._client.get("/get_world_size")["world_size"]
            policy.team.everyone(partial(self._send_weights, policy, workers, *self._meeting_place()))
            self._client.post("/reset_prefix_cache")
            return self._base
        self._drop_adapter()  # first, since a server with room for one would evict without a word
        # The server's cache knows an adapter by its name alone, so no name may ever be used twice.
        folder = Path(self._settings.folder or tempfile.gettempdir()).expanduser().resolve()
        adapter = self._adapter = folder / f"redink-{uuid.uuid4().hex}"
        with writing(adapter):
            policy.save(adapter, tokenizer=False)
        try:
            self._client.post("/v1/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter)})
        except Refused as refusal:
            raise RedinkError(f"The server did not take the adapter. {_FOR_ADAPTERS} {refusal}") from None
        return adapter.name

    def _meeting_place(self) -> tuple[str, int]:
        """The address by which the server knows this machine, and a free port."""
        place = urlsplit(self._client.url)
        port = place.port or (443 if place.scheme == "https" else 80)
        with socket.create_connection((str(place.hostname), port)) as link:
            host = link.getsockname()[0]
            with socket.create_server((host, 0), family=link.family) as free:
                return host, free.getsockname()[1]

    def _send_weights(self, policy: Policy, workers: int, host: str, port: int) -> None:
        from vllm.distributed import weight_transfer
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        if self._engine is None:
            rank = distributed.get_rank() if policy.team.size > 1 else 0
            self._engine = weight_transfer.WeightTransferTrainerFactory.trainer_init(
                init_info=NCCLTrainerInitInfo(
                    master_address=host, master_port=port, world_size=1 + workers, rank=rank
                ),
                client=weight_transfer.HTTPVLLMWeightSyncClient(self._client.url),
                source=weight_transfer.ModuleSource(policy.model),
            )
        self._engine.send_weights()

    def _drop_adapter(self) -> None:
        if adapter := self._adapter:
            self._adapter = None
            with suppress(RedinkError):  # a server that has gone, or never had it
                self._client.post("/v1/unload_lora_adapter", {"lora_name": adapter.name})
            shutil.rmtree(adapter, ignore_errors=True)

    def close(self) -> None:
        self._drop_adapter()
        self._client.close()


@contextmanager
def open_server(config: Config, settings: VllmConfig) -> Iterator[Server]:
    with closing(Server(config, settings)) as server:
        try:
            server.check()
        except RedinkError as error:
            raise InputError(str(error)) from None
        yield server
