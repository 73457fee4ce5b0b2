"""Ordinary training loops. On N ranks each must end where it ends as one process."""

import copy
import functools
from typing import Any

import horovod.torch as hvd
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from gpu_check.runs import FEATURES, LARGE_SIDE, Loop, Run

STEPS = range(4)
LOOPS: list[Loop] = []


def loop(function: Loop) -> Loop:
    LOOPS.append(function)
    return function


def clipped_step(model: nn.Module, optimizer: Any) -> torch.Tensor:
    norm = clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@loop
def clipping(run: Run) -> object:
    model, norms = run.mlp(), []
    optimizer = run.sgd(model)
    for step in STEPS:
        run.backward(model, step)
        norms.append(clipped_step(model, optimizer))
    return model.state_dict(), norms


@loop
def gradient_scaler(run: Run) -> object:
    model, scaler, scales = run.mlp(), torch.amp.GradScaler(run.device.type, init_scale=1024), []
    optimizer = run.sgd(model)
    for step in range(6):
        optimizer.zero_grad()
        overflow = float("inf") if step == 3 and run.ranks([1]) else 1
        scaler.scale(run.loss(model, step) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [1024] * 3 + [512] * 3
    return model.state_dict()


@loop
def scheduler_before_the_wrap_and_a_reload(run: Run) -> object:
    model, rates = run.mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = run.wrap(optimizer)
    for step in STEPS:
        run.backward(model, step)
        clipped_step(model, optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    return model.state_dict(), rates


@loop
def a_head_that_no_rank_uses(run: Run) -> object:
    heads, unused = nn.ModuleList([run.layers(FEATURES, 2), run.layers(FEATURES, 2)]), []
    optimizer = run.wrap(torch.optim.AdamW(heads.parameters(), 0.1, weight_decay=0.3))
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    for step, both in enumerate([False, True, False, False, False, True]):
        run.backward(lambda inputs, both=both: sum(head(inputs) for head in heads[: 1 + both]), step)  # type: ignore[misc, arg-type]
        unused.append([each.grad is None for each in heads.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return heads.state_dict(), optimizer.state_dict()["state"], unused


@loop
def a_gan(run: Run) -> object:
    generator, critic = run.layers(FEATURES, 8, FEATURES), run.mlp()
    of_generator, of_critic = run.sgd(generator), run.sgd(critic)
    for step in STEPS:
        of_critic.zero_grad()
        run.mean(critic(run.batch(step))).backward()
        fake = generator(run.batch(100 + step))
        run.mean(-critic(fake.detach())).backward()
        of_critic.step()
        of_generator.zero_grad()
        run.mean(critic(fake)).backward()
        of_generator.step()
    return generator.state_dict(), critic.state_dict()


def _checkpointed(run: Run, reentrant: bool) -> object:
    side = LARGE_SIDE[run.device.type]
    model = nn.ModuleList([run.layers(FEATURES, side), run.layers(side, side)])
    optimizer = run.sgd(model)

    def forward(inputs: torch.Tensor, uses: int) -> torch.Tensor:
        hidden: torch.Tensor = model[0](inputs)
        for _ in range(uses):
            hidden = checkpoint(model[1], hidden, use_reentrant=reentrant)
        return hidden

    for step, uses in enumerate([3, 3, 1, 3, 2]):
        run.backward(functools.partial(forward, uses=uses), step)
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def a_shared_layer_under_reentrant_checkpoints(run: Run) -> object:
    return _checkpointed(run, reentrant=True)


@loop
def a_shared_layer_under_plain_checkpoints(run: Run) -> object:
    return _checkpointed(run, reentrant=False)


@loop
def a_varying_number_of_passes(run: Run) -> object:
    model, norms = run.mlp(), []
    optimizer = run.sgd(model)
    for step, passes in enumerate([2, 1, 4, 3]):
        for each in range(passes):
            run.backward(model, 10 * step + each)
            norms.append(clip_grad_norm_(model.parameters(), 1e9))
        clipped_step(model, optimizer)
    return model.state_dict(), norms


@loop
def no_sync_among_other_passes(run: Run) -> object:
    model = run.mlp()
    optimizer = run.sgd(model)
    for step in STEPS:
        if step % 2:
            run.backward(model, 10 * step)
        with run.no_sync(optimizer):
            run.backward(model, 10 * step + 1)
            run.backward(model, 10 * step + 2)
        run.backward(model[0], 10 * step + 3)
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def fewer_and_more_passes_than_declared(run: Run) -> object:
    model = run.mlp()
    optimizer = run.sgd(model, backward_passes_per_step=3)
    for step, passes in enumerate([3, 2, 4, 1]):
        for each in range(passes):
            run.backward(model, 10 * step + each)
        for parameter in model.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad / passes
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@loop
def an_optimizer_for_each_layer(run: Run) -> object:
    model = run.layers(*[FEATURES] * 5)
    optimizers = [run.sgd(model[0]), run.sgd(model[2])]
    optimizers += [run.wrap(torch.optim.Adam(layer.parameters())) for layer in (model[4], model[6])]
    for step in STEPS:
        model.zero_grad()
        run.backward(model, step)
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


@loop
def optimizers_that_share_parameters(run: Run) -> object:
    model = run.mlp()
    whole, part = run.sgd(model), run.sgd(model[2:])
    for step in STEPS:
        run.backward(model, step)
        whole.step()
        clip_grad_norm_(model.parameters(), 0.1)
        part.step()
        whole.zero_grad()
    return model.state_dict()


@loop
def steps_from_within_the_backward_pass(run: Run) -> object:
    model = run.mlp()
    optimizers: dict[torch.Tensor, Any] = {
        each: run.wrap(torch.optim.Adam([each])) for each in model.parameters()
    }

    def update(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    hooks = [each.register_post_accumulate_grad_hook(update) for each in model.parameters()]
    for step in STEPS:
        run.backward(model, step)
    for hook in hooks:
        hook.remove()
    return model.state_dict()


@loop
def gradients_that_are_kept_across_passes(run: Run) -> object:
    model = run.mlp()
    optimizer = run.sgd(model)
    for step in STEPS:
        run.backward(model, step)
        first: list[Any] = [each.grad for each in model.parameters()]
        optimizer.zero_grad()
        run.backward(model, 100 + step)
        for parameter, kept in zip(model.parameters(), first, strict=True):
            parameter.grad = torch.maximum(kept, parameter.grad)  # type: ignore[arg-type]
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def gradients_assigned_by_hand(run: Run) -> object:
    model = run.mlp()
    optimizer, parameters = run.sgd(model), [*model.parameters()]
    for step in STEPS:
        if step == 2:
            run.backward(model, step)
        else:
            for parameter, gradient in zip(
                parameters, torch.autograd.grad(run.loss(model, step), parameters), strict=True
            ):
                parameter.grad = gradient
        optimizer.step()
        if step == 1:
            model.zero_grad()
    return model.state_dict()


@loop
def a_line_search(run: Run) -> object:
    model = run.layers(FEATURES, 5, 1)
    optimizer = run.wrap(torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"))

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = run.loss(model, 0)
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    return model.state_dict()


@loop
def groups_added_and_layers_unfrozen(run: Run) -> object:
    model = run.mlp()
    model[2].requires_grad_(False)
    optimizer = run.sgd(model[2:])
    for step in STEPS:
        if step == 2:
            model[2].requires_grad_(True)
            model[0].zero_grad()
            optimizer.add_param_group({"params": [*model[0].parameters()], "lr": 0.2})
        run.backward(model, step)
        clipped_step(model if step >= 2 else model[2:], optimizer)
    return model.state_dict()


@loop
def a_gradient_penalty_through_batch_norm(run: Run) -> object:
    model = nn.Sequential(run.layers(FEATURES, 5), run.batch_norm(5), run.layers(5, 5))
    model.extend([run.batch_norm(5, affine=False), nn.ELU(inplace=True), run.layers(5, 1)])
    optimizer = run.sgd(model)
    for step in STEPS:
        inputs = run.batch(step).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        run.mean((slope.norm(dim=1) - 1).square()).backward()
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def sparse_gradients_that_begin_late(run: Run) -> object:
    model = nn.ModuleList([run.layers(FEATURES, 2), nn.Embedding(9, 2, sparse=True, dtype=torch.float64)])
    model.to(run.device)
    optimizers = run.sgd(model[0]), run.wrap(torch.optim.SparseAdam(model[1].parameters(), 0.1))
    for step in STEPS:
        for each in range(2):
            run.backward(model[0], 10 * step + each)
            if step:
                run.backward(
                    lambda rows: model[1](rows[:, 0].abs().mul(3).long().clamp_max(8)), 10 * step + each
                )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@loop
def complex_weights(run: Run) -> object:
    model = nn.Linear(FEATURES, 2, dtype=torch.complex128, device=run.device)
    optimizer = run.sgd(model)
    for step in STEPS:
        run.backward(lambda inputs: model(inputs * (1 + 2j)).abs(), step)
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def ranks_that_skip_passes_and_log_their_loss(run: Run) -> object:
    model = run.mlp()
    optimizer = run.sgd(model)
    for step in range(8):
        run.backward(model, step, among=[step % 2] if step % 4 < 3 else None)
        if step >= 4:
            hvd.allreduce(torch.ones(1, device=run.device))
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def ranks_that_make_different_numbers_of_passes(run: Run) -> object:
    model = run.mlp()
    optimizer = run.sgd(model)
    for step in STEPS:
        for each in range(3):
            run.backward(model, 10 * step + each, among=[step % 2] if each else None)
        clipped_step(model, optimizer)
    return model.state_dict()


@loop
def experts_with_optimizers_of_their_own(run: Run) -> object:
    experts = nn.ModuleList(run.layers(FEATURES, 2) for _ in range(hvd.size() + 1))
    optimizers = [run.wrap(torch.optim.AdamW(each.parameters(), 0.1)) for each in experts]
    for step in STEPS:
        losses = [run.loss(experts[(rank + step) % len(experts)], step, [rank]) for rank in run.ranks()]
        torch.stack(losses).sum().backward()
        clip_grad_norm_(experts.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return experts.state_dict()
