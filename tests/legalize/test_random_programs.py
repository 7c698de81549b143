"""Random programs, lowered to random parts of Core ATen. REFUNC_EXAMPLES sets how many (a twelfth of it)."""

import os
import random

from legalize.random_programs import draw_ops, draw_program

from refunc import RefuncError
from refunc.passes import Legalize

EXAMPLES, SEED = int(os.environ.get("REFUNC_EXAMPLES", "300")) // 12, int(os.environ.get("REFUNC_SEED", "0"))


def test_a_random_program_equals_eager_or_is_refused():
    lowered, mistakes = 0, []
    for seed in range(SEED, SEED + EXAMPLES):
        rng = random.Random(seed)
        case = draw_program(rng)
        try:
            result = Legalize(draw_ops(rng, case.program), for_runtime=rng.random() < 0.5)(case.program).graph_module
        except RefuncError:
            continue
        lowered += 1
        if mistake := case.mistake(result.module()(*case.args)):
            mistakes.append(f"seed {seed}: {mistake}")
    assert not mistakes, "\n".join(mistakes)
    assert lowered > EXAMPLES / 2
