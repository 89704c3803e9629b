from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
NORMALISE = """
def normalise(rows, gain):
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + 1e-6) * gain

def get_inputs():
    return [torch.randn(12, 40), torch.randn(40)]
"""
MODEL = """
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 24)
        self.register_buffer("shift", torch.randn(24), persistent=False)

    def forward(self, x):
        return torch.tanh(self.layer(x) + self.shift)

def get_init_inputs():
    return [32]

def get_inputs():
    return [torch.randn(20, 32)]
"""


def refusal(result):
    """The one line of a command that failed."""
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line
