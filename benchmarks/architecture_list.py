"""Small versions of well-known architectures. Each builder gives (model, loss), and loss(model) runs one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torchvision import models
from workloads import Workload

hf.logging.set_verbosity_error()

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = {**SIZES, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
SEQ2SEQ = {
    "vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1, "use_cache": False,
}  # fmt: skip
CAUSAL, MASKED = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM


def scalar(out: Any) -> torch.Tensor:
    if getattr(out, "loss", None) is not None:
        return out.loss
    if isinstance(out, dict):
        return sum(map(scalar, out.values()))
    if isinstance(out, (list, tuple)):
        return sum(map(scalar, out))
    return out.float() if out.ndim == 0 else (out.float() - torch.linspace(-1, 1, out.shape[-1])).square().mean()


def from_hf(auto: Any, kind: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Callable[[], Workload]:
    def build() -> Workload:
        batch = inputs()
        return auto.from_config(hf.AutoConfig.for_model(kind, **config)).train(), lambda model: scalar(model(**batch))

    return build


def tokens() -> dict[str, Any]:
    ids, mask = torch.randint(3, 90, (4, 12)), torch.ones(4, 12, dtype=torch.long)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def pixels() -> dict[str, Any]:
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def on(make: Callable[[], nn.Module], *shapes: tuple[int, ...]) -> Callable[[], Workload]:
    def build() -> Workload:
        inputs = [torch.randn(shape) for shape in shapes or [(4, 3, 64, 64)]]
        return make(), lambda model: scalar(model(*inputs))

    return build


def from_timm(name: str, **options: Any) -> Callable[[], Workload]:
    return on(lambda: timm.create_model(name, num_classes=4, **options))


def detector(kind: Any, **options: Any) -> Callable[[], Workload]:
    def build() -> Workload:
        backbone = nn.Sequential(nn.Conv2d(3, 32, 3, 4), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2))
        backbone.out_channels = 32
        images = [torch.rand(3, 60, 64), torch.rand(3, 64, 56)]
        target = {"boxes": torch.tensor([[4.0, 4, 30, 30], [20, 20, 50, 55]]), "labels": torch.tensor([1, 2])}
        model = kind(backbone, 3, min_size=64, max_size=64, **options)
        return model, lambda model: scalar(model(images, [target, target]))

    return build


def anchors(*sizes: int) -> nn.Module:
    return models.detection.rpn.AnchorGenerator((sizes,), ((1.0,),))


def clip() -> Workload:
    config = hf.CLIPConfig(
        text_config=TEXT, vision_config={**SIZES, "image_size": 32, "patch_size": 8}, projection_dim=16
    )
    batch = {"input_ids": tokens()["input_ids"], "pixel_values": pixels()["pixel_values"], "return_loss": True}
    return hf.CLIPModel(config), lambda model: model(**batch).loss


ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    "transformers/bert": from_hf(MASKED, "bert", tokens, **TEXT),
    "transformers/distilbert": from_hf(
        MASKED, "distilbert", tokens, vocab_size=99, dim=32, n_layers=1, n_heads=2, hidden_dim=64
    ),
    "transformers/albert": from_hf(MASKED, "albert", tokens, **{**TEXT, "num_hidden_layers": 6}, embedding_size=16),
    "transformers/deberta-v2": from_hf(
        MASKED, "deberta-v2", tokens, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "transformers/modernbert": from_hf(MASKED, "modernbert", tokens, **TEXT, cls_token_id=1, sep_token_id=2),
    "transformers/gpt2": from_hf(CAUSAL, "gpt2", tokens, **TEXT, attn_implementation="eager"),
    "transformers/gpt_neox": from_hf(CAUSAL, "gpt_neox", tokens, **TEXT),
    "transformers/gptj": from_hf(CAUSAL, "gptj", tokens, **TEXT, rotary_dim=8),
    "transformers/opt": from_hf(CAUSAL, "opt", tokens, **TEXT, ffn_dim=64, word_embed_proj_dim=32),
    "transformers/bloom": from_hf(CAUSAL, "bloom", tokens, **TEXT),
    "transformers/falcon": from_hf(CAUSAL, "falcon", tokens, **TEXT),
    "transformers/llama": from_hf(CAUSAL, "llama", tokens, **DECODER),
    "transformers/qwen3": from_hf(CAUSAL, "qwen3", tokens, **DECODER),
    "transformers/gemma2": from_hf(CAUSAL, "gemma2", tokens, **DECODER, attn_implementation="eager"),
    "transformers/mixtral": from_hf(CAUSAL, "mixtral", tokens, **DECODER, num_local_experts=4),
    "transformers/mamba": from_hf(CAUSAL, "mamba", tokens, **TEXT, state_size=4, use_cache=False),
    "transformers/t5": from_hf(
        hf.AutoModelForSeq2SeqLM,
        "t5",
        tokens,
        vocab_size=99,
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "transformers/bart": from_hf(hf.AutoModelForSeq2SeqLM, "bart", tokens, **SEQ2SEQ),
    "transformers/whisper": from_hf(
        hf.AutoModelForSpeechSeq2Seq,
        "whisper",
        lambda: {"input_features": torch.randn(4, 8, 32), "labels": tokens()["labels"]},
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=16,
    ),
    "transformers/wav2vec2": from_hf(
        hf.AutoModelForCTC,
        "wav2vec2",
        lambda: {"input_values": torch.randn(4, 800), "labels": tokens()["labels"]},
        **TEXT,
        conv_dim=(16, 16),
        conv_stride=(4, 4),
        conv_kernel=(8, 8),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.0,
    ),
    "transformers/vit": from_hf(
        hf.AutoModelForImageClassification, "vit", pixels, **SIZES, image_size=32, patch_size=8
    ),
    "transformers/dinov2": from_hf(
        hf.AutoModelForImageClassification, "dinov2", pixels, **SIZES, image_size=64, patch_size=8
    ),
    "transformers/clip": clip,
    "timm/vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=1, drop_path_rate=0.1),
    "timm/convnextv2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
    "timm/swinv2": from_timm("swinv2_tiny_window8_256", img_size=64, embed_dim=24, depths=(2,), num_heads=(3,)),
    "timm/eva02": from_timm("eva02_tiny_patch14_224", img_size=64, patch_size=16, depth=1),
    "timm/beit": from_timm("beit_base_patch16_224", img_size=64, embed_dim=48, depth=1),
    "timm/xcit": from_timm("xcit_nano_12_p16_224", img_size=64, depth=1, cls_attn_layers=1),
    "timm/metaformer": on(lambda: timm.models.MetaFormer(num_classes=4, depths=(1, 1), dims=(16, 32))),
    "timm/mlp_mixer": on(lambda: timm.models.MlpMixer(num_classes=4, img_size=64, num_blocks=1, embed_dim=32)),
    "timm/efficientnet": from_timm("test_efficientnet"),
    "timm/nfnet": from_timm("test_nfnet"),
    "timm/mambaout": from_timm("test_mambaout"),
    "torchvision/resnet18": on(lambda: models.resnet18(num_classes=4)),
    "torchvision/densenet": on(lambda: models.DenseNet(8, (2, 2), 16, num_classes=4, memory_efficient=True)),
    "torchvision/squeezenet": on(lambda: models.squeezenet1_1(num_classes=4)),
    "torchvision/shufflenet_v2": on(lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 64, 64], num_classes=4)),
    "torchvision/vit": on(
        lambda: nn.Sequential(*list(models.VisionTransformer(64, 16, 1, 2, 32, 64).encoder.children())), (4, 17, 32)
    ),
    "torchvision/swin": on(lambda: models.SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=4)),
    "torchvision/r3d": on(
        lambda: models.video.resnet.VideoResNet(
            models.video.resnet.BasicBlock,
            [models.video.resnet.Conv2Plus1D] * 4,
            [1] * 4,
            models.video.resnet.R2Plus1dStem,
            4,
        ),
        (4, 3, 24, 16, 16),
    ),
    "torchvision/deeplab_head": on(lambda: models.segmentation.deeplabv3.DeepLabHead(8, 4), (8, 8, 8, 8)),
    "torchvision/retinanet": detector(models.detection.RetinaNet, anchor_generator=anchors(16, 32)),
    "torchvision/faster_rcnn": detector(
        models.detection.FasterRCNN,
        box_batch_size_per_image=16,
        rpn_post_nms_top_n_train=20,
        rpn_anchor_generator=anchors(16, 32),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
    ),
}
