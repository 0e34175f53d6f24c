import pytest

from tests.interop.torch_cases import under


@pytest.fixture(params=["fbgemm", pytest.param("qnnpack", marks=pytest.mark.thorough)])
def engine(request):
    with under(request.param):
        yield request.param


@pytest.fixture
def fbgemm():
    with under("fbgemm"):
        yield
