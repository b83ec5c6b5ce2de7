"""Imported once before a fork, so that the processes that it makes need not do this work."""

import gc

import omegaconf  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import redink.learn.runner
import redink.training  # noqa: F401
from redink.registry import domains
from redink.runs.report import _template

get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns
domains()
_template()  # compiles the report's page
gc.freeze()  # or else each process copies most of this memory at its first full collection
