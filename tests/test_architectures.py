"""Unedited models from torchvision, timm and transformers, and the shapes of code people write."""

import pytest
import torch
import torch.nn.functional as F
from kit import Net, architecture_trains, falls_back
from torch import nn

timm, torchvision, hf = (pytest.importorskip(name) for name in ("timm", "torchvision", "transformers"))
detection = torchvision.models.detection
pytestmark = falls_back

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 99}


def images(model, batch, length):
    return model(torch.randn(batch, 3, 32 + 4 * length, 32 + 4 * length))


def tokens(model, batch, length):
    ids = torch.randint(3, 90, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return model(input_ids=ids, attention_mask=mask, labels=ids.clone())


def sequences(model, batch, length):
    return model(torch.randn(batch, length, 32), torch.randint(2, length + 1, (batch,)))


def resnet18():
    return torchvision.models.resnet18(num_classes=4), images


def convnext():
    options = {"num_classes": 4, "depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32), "ls_init_value": 1.0}
    return timm.create_model("convnext_atto", **options), images


def faster_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2))
    backbone.out_channels = 16
    model = detection.FasterRCNN(
        backbone,
        3,
        min_size=64,
        max_size=64,
        box_batch_size_per_image=16,
        rpn_post_nms_top_n_train=20,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
    )
    target = {"boxes": torch.tensor([[4.0, 4, 30, 30], [20, 20, 50, 55]]), "labels": torch.tensor([1, 2])}
    return model, lambda m, b, n: m([torch.rand(3, 56 + n, 56 + n) for _ in range(b)], [target] * b)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0)), tokens


def gpt2():
    config = hf.GPT2Config(
        vocab_size=99,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=1,
        eos_token_id=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
    return hf.GPT2LMHeadModel(config), tokens


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, use_cache=False)), tokens


def llama_checkpointed():
    model, call = llama()
    model.gradient_checkpointing_enable()
    return model, call


def t5():
    config = hf.T5Config(
        vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0, dropout_rate=0
    )
    return hf.T5ForConditionalGeneration(config), tokens


def transformer_encoder():
    def forward(m, x, lengths):
        return m.encoder(x, src_key_padding_mask=torch.arange(x.shape[1]) >= lengths[:, None])

    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    return Net(forward, encoder=nn.TransformerEncoder(layer, 2)), sequences


def packed_lstm():
    def forward(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(m.first(x), lengths, batch_first=True, enforce_sorted=False)
        return m.last(nn.utils.rnn.pad_packed_sequence(m.lstm(packed)[0], batch_first=True)[0])

    return Net(forward, first=nn.Linear(32, 32), lstm=nn.LSTM(32, 32, 2), last=nn.Linear(32, 4)), sequences


def cell_loop_of_data_dependent_length():
    def forward(m, x, lengths):
        hidden = memory = torch.zeros(x.shape[0], 32)
        for t in range(x.shape[1]):
            if not (t < lengths).any():
                break
            i, f, g, o = m.gates(torch.cat([x[:, t], hidden], 1)).chunk(4, 1)
            memory = f.sigmoid() * memory + i.sigmoid() * g.tanh()
            hidden = torch.where((t < lengths)[:, None], o.sigmoid() * memory.tanh(), hidden)
        return m.last(hidden)

    return Net(forward, gates=nn.Linear(64, 128), last=nn.Linear(32, 4)), sequences


class Sentence:
    """Its .to() moves it in place and returns None, so it must not be treated as a tensor."""

    def __init__(self, words, label):
        self.words, self.label = words, label

    def to(self, device):
        self.words = self.words.to(device)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(99, 32), nn.Linear(32, 32)
        self.tags = nn.Parameter(torch.randn(32, 4) / 6)

    def forward(self, sentences):
        return self.hidden(torch.stack([self.embed(s.words).mean(0) for s in sentences]))

    def forward_loss(self, sentences):
        return F.cross_entropy(self.forward(sentences) @ self.tags, torch.tensor([s.label for s in sentences]))


def objects_through_another_method():
    return Tagger(), lambda m, b, n: m.forward_loss([Sentence(torch.randint(99, (n + i,)), i) for i in range(b)])


@pytest.mark.parametrize("level", [pytest.param("O1", marks=pytest.mark.slow), "O2"])
@pytest.mark.parametrize(
    "build",
    [
        resnet18,
        bert,
        llama,
        transformer_encoder,
        packed_lstm,
        cell_loop_of_data_dependent_length,
        objects_through_another_method,
        *(
            pytest.param(build, marks=pytest.mark.slow)
            for build in (convnext, faster_rcnn, gpt2, llama_checkpointed, t5)
        ),
    ],
)
def test_trains_in_bf16(build, level):
    architecture_trains(build, level)
