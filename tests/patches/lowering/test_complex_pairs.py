import pytest
import torch
from support.harness import DEVICE, check, compile_model, dim, loose, rand, seen
from torch import nn


class Rotary(nn.Module):
    """As in the Llama reference code."""

    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(64.0), 100.0 ** -torch.linspace(0, 1, 4))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turns = self.turns[: x.shape[1]].view(1, x.shape[1], 1, -1)
        return torch.view_as_real(pairs * turns * turns.conj() * turns).flatten(3).type_as(x) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embeddings_end_in_the_engine(dynamic):
    samples = [(rand(2, n, 3, 8).half(),) for n in ((9, 30) if dynamic else (9,))]
    check(Rotary(), samples, [{1: dim("n", 2, 63)}] if dynamic else None, atol=0.01)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.stft(x, 16, 4, window=x[0, :16], return_complex=True)[..., :-1].abs() ** 2,
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0.5),
        lambda x: torch.fft.ifft(torch.complex(x, x * 2)).real,
    ],
    ids=["stft", "irfft2", "ifft"],
)
def test_an_fft_runs_in_pytorch_between_engines(transform):
    def model(x):
        return transform(x.relu()) + 1

    x = rand(2, 64).to(DEVICE)
    torch.testing.assert_close(compile_model(model, (x,))(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(seen.settings) >= 2


def test_a_spectrogram_of_any_length():
    def model(x):
        spectrum = torch.stft(x, 16, 4, window=x[0, :16], return_complex=True)
        return torch.view_as_real(spectrum).pow(2).sum(-1).mean(-1)

    compiled = compile_model(model, (rand(1, 64),), [{1: loose(32, 128)}])
    for x in (rand(1, n).to(DEVICE) for n in (64, 32, 127)):
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
