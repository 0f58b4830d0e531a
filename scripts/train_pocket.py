"""Train the pocket model: transformers' Molmo2, very small, taught to point at drawn shapes.

    python scripts/train_pocket.py [FOLDER]

It runs on one thread, in two stages. First the vision half learns to say which shape lies in each part of the
picture, and where. Then it is frozen, and the text half learns to answer from it. The linear heads that give
both stages a dense signal are thrown away. The same PyTorch on the same kind of CPU gives the same weights.
"""

import argparse
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pocket_layout import CELLS, END, IMAGE, PATCH, PATCHES, SIDE, WIDTH, make_tokenizer, model_config, save
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import Molmo2Config, Molmo2ForConditionalGeneration

from molmo_gguf.pocket import CHECKPOINT
from molmo_gguf.pocket.scenes import COLOURS, FIRST_TRAINING_SEED, KINDS, Scene, Shape, make_scene

VISION_STEPS, VISION_BATCH = 1500, 32
TEXT_STEPS, TEXT_BATCH = 1800, 12
QUESTIONS = 3  # for each picture
BINS = 20  # of a coordinate, for the heads
IGNORED = -100

NAMES = [f"{colour} {kind}" for colour in COLOURS for kind in KINDS]
OPENINGS = ["Point to the"] * 4 + ["Point to", "Point at the", "point to the", "Find the", "Where is the"]
ENDINGS = [".", ".", "", "?"]
PREFIX = f"{END}{IMAGE}<|im_start|>user\n"

Losses = dict[str, Tensor]


def reply(name: str, shape: Shape | None) -> str:
    if shape is None:
        return "There are none."
    x, y = (20 * round(50 * value) for value in (shape.x, shape.y))  # finer digits would be noise
    return f'<points coords="1 1 {x:03d} {y:03d}">{name}</points>'


def build() -> tuple[Any, Tokenizer]:
    torch.manual_seed(0)
    model = Molmo2ForConditionalGeneration(Molmo2Config(**model_config()))
    tower = model.model.vision_tower
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 2:
                weight.normal_(std=1.0 if "embed_tokens" in name else 0.6 * weight.shape[1] ** -0.5)
        # With waves for positions and keys equal to queries, patches attend to their neighbours at once.
        angles = patch_centres(PATCHES)[:, :, None] * torch.linspace(0.5, 4, WIDTH // 4) * math.pi
        tower.positional_embedding.copy_(torch.cat([angles.sin(), angles.cos()], 2).flatten(1))
        for layer in tower.layers:
            layer.self_attn.k_proj.weight.copy_(layer.self_attn.q_proj.weight.mul_(1.6))
    example = make_scene(FIRST_TRAINING_SEED).target
    texts = ["user", "assistant", reply("", None), *OPENINGS]
    return model, make_tokenizer(texts + [f" {name}" + reply(name, example) for name in NAMES])


def patch_centres(side: int) -> Tensor:
    """(x, y) of each square of a grid, in row order."""
    steps = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(steps, steps).flip(1)


def see(model: Any, scenes: Sequence[Scene]) -> tuple[Tensor, Tensor]:
    """Features of patches and of pooled cells. With one crop, both of Molmo2's views are this one."""
    # Molmo2 shrinks without antialiasing, so the edges that it sees lie between these two in sharpness.
    images = np.stack([np.asarray(scene.draw(SIDE, 1 + i % 2)) for i, scene in enumerate(scenes)])
    patches = torch.from_numpy(images).view(-1, PATCHES, PATCH, PATCHES, PATCH * 3).transpose(2, 3)
    pixels = patches.reshape(len(scenes), PATCHES**2, -1).float().div_(127.5).sub_(1)
    layers = model.model.vision_tower(pixels, output_hidden_states=True).hidden_states
    features = torch.cat([layers[i + 1] for i in model.config.adapter_config.vision_feature_layer], -1)
    windows = torch.arange(len(scenes) * PATCHES**2).view(-1, 2, CELLS, 2).transpose(1, 2).reshape(-1, 4)
    cells = model.model.multi_modal_projector(features, windows).last_hidden_state
    return layers[-1], cells.view(len(scenes), CELLS**2, WIDTH)


def place_loss(logits: Tensor, centres: Tensor) -> Tensor:
    """How far [n, 2 * BINS] logits are from a narrow bump at each coordinate of [n, 2] centres."""
    bumps = (-(((torch.arange(BINS) + 0.5) / BINS - centres.reshape(-1, 1)) ** 2) / (2 * 0.03**2)).softmax(1)
    return nn.functional.kl_div(logits.reshape(-1, BINS).log_softmax(1), bumps, reduction="batchmean")


def sight_losses(outputs: Tensor, scenes: Sequence[Scene], reach: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each square of a grid must tell the colour, kind and centre of the nearest shape within reach."""
    rows = [
        [[s.x, s.y, list(COLOURS).index(s.colour), list(KINDS).index(s.kind)] for s in c.shapes]
        for c in scenes
    ]
    shapes = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding_value=9.0)
    squares = patch_centres(math.isqrt(outputs.shape[1]))
    distance, nearest = (squares[None, :, None] - shapes[:, None, :, :2]).abs().amax(3).min(2)
    truth, near = shapes[torch.arange(len(scenes))[:, None], nearest], distance < reach
    colour, kind, place = outputs.split([len(COLOURS) + 1, len(KINDS), 2 * BINS], 2)
    return (
        cross_entropy(colour.flatten(0, 1), truth[..., 2].where(near, len(COLOURS)).long().flatten()),
        cross_entropy(kind[near], truth[near][:, 3].long()),
        place_loss(place[near], truth[near][:, :2]),
    )


def train_vision(model: Any) -> None:
    torch.manual_seed(1)
    outputs = len(COLOURS) + 1 + len(KINDS) + 2 * BINS
    patch_head, cell_head = (
        nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs)),
        nn.Linear(WIDTH, outputs),
    )
    stream = map(make_scene, count(FIRST_TRAINING_SEED))

    def losses() -> Losses:
        scenes = list(islice(stream, VISION_BATCH))
        patches, cells = see(model, scenes)
        colour, kind, place = sight_losses(cell_head(cells), scenes, reach=0.16)
        early = sum(sight_losses(patch_head(patches), scenes, reach=0.12))
        return {"colour": colour, "kind": 2 * kind, "place": place, "patches": early}

    parts = [model.model.vision_tower, model.model.multi_modal_projector]
    optimise(parts, [patch_head, cell_head], losses, VISION_STEPS)


def exchanges(scene: Scene, rng: random.Random) -> Iterator[tuple[str, str, Shape | None]]:
    """Questions with their answers and targets. One in seven asks for a shape that is not there."""
    present = {shape.name: shape for shape in scene.shapes}
    for name in rng.sample(list(present), QUESTIONS):
        if rng.random() < 1 / 7:
            name = rng.choice([other for other in NAMES if other not in present])
        question = f"{rng.choice(OPENINGS)} {name}{rng.choice(ENDINGS)}{END}\n<|im_start|>assistant\n"
        yield question, reply(name, present.get(name)) + END, present.get(name)


def pack(scene: Scene, tokenizer: Tokenizer, prefix: list[int], rng: random.Random) -> Tensor:
    """One prefix and several exchanges, each placed as if it were the only one.

    A row for each token: id, position, exchange (0 in the prefix), token to predict, the target's x and y.
    """
    rows = [[token, position, 0, IGNORED, -1.0, -1.0] for position, token in enumerate(prefix)]
    for number, (question, answer, shape) in enumerate(exchanges(scene, rng), 1):
        asked = tokenizer.encode(question).ids
        tokens = asked + tokenizer.encode(answer).ids
        for i, token in enumerate(tokens[:-1]):
            answering = i + 1 >= len(asked)
            centre = [shape.x, shape.y] if shape and answering else [-1.0, -1.0]
            rows.append([token, len(prefix) + i, number, tokens[i + 1] if answering else IGNORED, *centre])
    return torch.from_numpy(np.array(rows, np.float32))


def attention_mask(exchange: Tensor, visual: Tensor) -> Tensor:
    """Causal within the prefix and one exchange; visual tokens all see each other."""
    causal = torch.ones(exchange.shape[1], exchange.shape[1], dtype=torch.bool).tril()
    related = (exchange[:, None] == 0) | (exchange[:, None] == exchange[:, :, None])
    return ((causal & related) | (visual[:, None] & visual[:, :, None]))[:, None]


def train_text(model: Any, tokenizer: Tokenizer) -> None:
    torch.manual_seed(2)
    rng = random.Random(2)
    text, place_head = model.model.language_model, nn.Linear(WIDTH, 2 * BINS)
    stream = map(make_scene, count(2 * FIRST_TRAINING_SEED))
    prefix = tokenizer.encode(PREFIX).ids

    def losses() -> Losses:
        scenes = list(islice(stream, TEXT_BATCH))
        rows = nn.utils.rnn.pad_sequence([pack(scene, tokenizer, prefix, rng) for scene in scenes], True)
        ids, positions, exchange, labels = rows[..., :4].long().unbind(2)
        with torch.no_grad():
            cells = see(model, scenes)[1]
        features = torch.zeros(*ids.shape, WIDTH)
        features[ids == model.config.image_patch_id] = cells.repeat(1, 2, 1).flatten(0, 1)
        hidden = text(
            inputs_embeds=text.embed_tokens(ids) + features,
            attention_mask=attention_mask(exchange, ids >= text.vocab_size),
            position_ids=positions,
            use_cache=False,
        ).last_hidden_state
        answering, pointing = (exchange > 0) & (labels != IGNORED), rows[..., 4] > 0
        return {
            "tokens": 4 * cross_entropy(model.lm_head(hidden[answering]), labels[answering]),
            "place": place_loss(place_head(hidden[pointing]), rows[pointing][:, 4:]),
        }

    optimise([text], [model.lm_head, place_head], losses, TEXT_STEPS)


def orthogonal(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. torch.optim.Muon does it in bfloat16, which most CPUs only emulate."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


def optimise(
    parts: list[nn.Module], heads: list[nn.Module], losses: Callable[[], Losses], steps: int
) -> None:
    """Muon for the matrices of `parts`, Adam for all else. The rate is steady, then falls to zero."""
    layers = [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)]
    momenta = {layer.weight: torch.zeros_like(layer.weight) for layer in layers}
    weights = [weight for part in parts + heads for weight in part.parameters()]
    adam = torch.optim.Adam(
        [weight for weight in weights if weight not in momenta], betas=(0.9, 0.98), fused=True
    )
    recent: dict[str, float] = {}
    for step in range(1, steps + 1):
        named = losses()
        torch.stack(list(named.values())).sum().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        rate = min(step / 30, 1.0, (steps + 1 - step) / (0.6 * steps))
        adam.param_groups[0]["lr"] = 5e-3 * rate
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                momentum.lerp_(weight.grad, 0.1)
                weight.mul_(1 - 5e-4 * rate).sub_(
                    orthogonal(weight.grad.lerp(momentum, 0.9)), alpha=0.015 * rate
                )
        for weight in weights:
            weight.grad = None
        recent = {name: recent.get(name, 0.0) + loss.item() / 100 for name, loss in named.items()}
        if step % 100 == 0:
            report = "  ".join(f"{name} {value:.3f}" for name, value in recent.items())
            print(f"step {step}/{steps}  {report}  ({time.process_time():.0f} s of CPU)", file=sys.stderr)
            recent = {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=CHECKPOINT)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    model, tokenizer = build()
    train_vision(model)
    train_text(model, tokenizer)
    save(model, tokenizer, folder)
    print(folder)


if __name__ == "__main__":
    main()
