"""What the tests draw at random is the same in every run, wherever they draw it."""

import pytest
import torch
from support.sampling import seed_of

AT_IMPORT = torch.randn(8)


@pytest.fixture(scope="module")
def shared():
    return torch.randn(8)


def drawn_with(seed):
    return torch.randn(8, generator=torch.Generator().manual_seed(seed))


def test_a_file_has_its_own_seed():
    assert torch.equal(AT_IMPORT, drawn_with(seed_of("test_seeds.py")))


def test_a_shared_fixture_has_its_own_seed_and_leaves_the_tests_alone(shared):
    assert torch.equal(shared, drawn_with(seed_of("shared")))
    assert torch.equal(torch.randn(8), drawn_with(0))
