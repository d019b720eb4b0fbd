"""What tensor parallelism refuses before it reads a weight. tests/backends/ranks runs it."""

import pytest
import transformers

from flexspec import LLM, BackendError, ModelError, OptionError
from flexspec.backends import Job
from flexspec.backends.torch import config as configs
from flexspec.backends.torch.split import plan_for
from flexspec.checkpoints import Checkpoint

QWEN3_32B = dict(num_attention_heads=64, num_key_value_heads=8, intermediate_size=25600)
FP8 = dict(quantization_config=dict(quant_method="fp8"))


def plan(folder, model_type, degree, **settings):
    transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **settings).save_pretrained(
        folder
    )
    checkpoint = Checkpoint(str(folder))
    return plan_for(Job([checkpoint], tensor_parallel=degree), configs.read_config(checkpoint))


@pytest.mark.parametrize(
    ("model_type", "degree", "settings", "error", "message"),
    [
        ("qwen3", 3, QWEN3_32B, OptionError, "divide the 64 attention heads.* are 1, 2, 4, 8.$"),
        ("qwen3", 16, QWEN3_32B, OptionError, "divide the 8 key-value heads"),
        ("llama", 4, dict(intermediate_size=102), OptionError, "102 outputs of gate_proj.* 1, 2.$"),
        ("mixtral", 4, dict(num_local_experts=6), OptionError, "divide the 6 experts"),
        ("llama", 2, FP8, OptionError, "is quantised"),
        ("opt", 2, {}, ModelError, "no tensor-parallel plan.*pipeline_parallel"),
        ("helium", 2, {}, ModelError, "not tested to split it"),
    ],
)
def test_refusals(tmp_path, model_type, degree, settings, error, message):
    with pytest.raises(error, match=message):
        plan(tmp_path, model_type, degree, **settings)


def test_an_older_transformers_is_told_to_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr(configs.transformers, "__version__", "5.0.0")
    with pytest.raises(BackendError, match=r"pip install 'transformers>=5.27,<6'"):
        plan(tmp_path, "llama", 2)


@pytest.mark.parametrize("options", [dict(backend="torch"), dict(device="cpu")])
def test_without_torchrun_the_error_has_its_command(tiny, options):
    with pytest.raises(BackendError, match=r"torchrun .*-node 2 -m flexspec .*-parallel 2"):
        LLM(tiny(), tensor_parallel=2, **options)
