"""A file for each family: its layer, its model, and how its files differ from its module tree."""

from moejax.decoder import Decoder
from moejax.models.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE
from moejax.models.family import Family, register
from moejax.models.gpt_oss import GPT_OSS
from moejax.models.granitemoe import GRANITE_MOE
from moejax.models.olmoe import OLMOE
from moejax.models.qwen2_moe import QWEN2_MOE
from moejax.models.qwen3 import QWEN3
from moejax.models.qwen3_5 import QWEN35, QWEN35_MOE
from moejax.models.qwen3_moe import QWEN3_MOE, Qwen3MoeLayer, Qwen3MoeModel
from moejax.models.qwen3_next import QWEN3_NEXT
from moejax.models.qwen3_vl_moe import QWEN3_OMNI_MOE, QWEN3_VL_MOE
from moejax.models.qwen4 import QWEN4

__all__ = ["Decoder", "Family", "Qwen3MoeLayer", "Qwen3MoeModel", "register"]

_QWEN = QWEN3_MOE, QWEN3, QWEN3_VL_MOE, QWEN3_OMNI_MOE, QWEN3_NEXT, QWEN35_MOE, QWEN35, QWEN4, QWEN2_MOE
for _family in (*_QWEN, GRANITE_MOE, OLMOE, GPT_OSS, DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE):
    register(_family)
