"""Dense FP64 references. They share nothing with the package, and autograd makes their gradients."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _transformed(logits, labels, logit_scale, softcap, temperature, ignore_index, vocab_size):
    scored = labels != ignore_index
    z = torch.where(scored[..., None], logits.double()[..., :vocab_size], 0) * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if torch.is_tensor(temperature):
        temperature = torch.where(scored, temperature.double(), 1)[..., None]
    return z / temperature, torch.where(scored, labels, 0).long(), scored


def _or_all_scored(labels, rows, ignore_index):
    return torch.full(rows.shape[:-1], int(ignore_index == 0), device=rows.device) if labels is None else labels


def _precise_log_softmax(z):
    """Keeps a confident token's tiny log-probability, and its gradient."""
    top = F.one_hot(z.argmax(-1), z.shape[-1]).bool()
    gaps = torch.where(top, 0, z - z.gather(-1, z.argmax(-1, keepdim=True)))
    return gaps - torch.where(top, 0, gaps.exp()).sum(-1, keepdim=True).log1p()


def _picked(z, columns, support, use_support=None):
    """Log-probabilities at `columns`: 0 at -1, and -inf without gradient outside the support."""
    inside = torch.ones_like(z, dtype=torch.bool)
    if support is not None:
        spare = torch.zeros(*z.shape[:-1], z.shape[-1] + 1, dtype=torch.bool, device=z.device)
        inside = spare.scatter(-1, support.long() + 1, True)[..., 1:] & ~z.isneginf()
    if use_support is not None:
        inside = inside | (use_support == 0)[..., None]
    log_p = _precise_log_softmax(torch.where(inside.any(-1, keepdim=True), z.masked_fill(~inside, -torch.inf), 0))
    log_p = log_p.masked_fill(~inside, -torch.inf)
    return log_p.gather(-1, columns.long().clamp_min(0)).masked_fill(columns < 0, 0)


def _tail(z, columns):
    """The logarithm of the mass outside `columns`: -inf without gradient where there is none."""
    spare = torch.zeros(*z.shape[:-1], z.shape[-1] + 1, dtype=torch.bool, device=z.device)
    named = spare.scatter(-1, columns.long() + 1, True)[..., 1:] | z.isneginf()
    is_empty = named.all(-1)
    others = torch.where(is_empty[..., None], 0, _precise_log_softmax(z).masked_fill(named, -torch.inf))
    return others.logsumexp(-1).masked_fill(is_empty, -torch.inf)


def token_logprobs(
    logits,
    labels,
    *,
    ids=None,
    support=None,
    use_support=None,
    top_k=None,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    ignore_index=-100,
    vocab_size=None,
    **_,
):
    labels = _or_all_scored(labels, logits, ignore_index)
    z, targets, scored = _transformed(logits, labels, logit_scale, softcap, temperature, ignore_index, vocab_size)
    log_p = z.log_softmax(-1)
    scores = {
        "logprobs": log_p.gather(-1, targets[..., None])[..., 0],
        "entropy": -(log_p.exp() * torch.where(log_p.isneginf(), 0, log_p)).sum(-1),
        "logsumexp": z.logsumexp(-1),
        "mean_logits": z.mean(-1).detach(),
        "log_sum_sq_probs": (2 * log_p).logsumexp(-1).detach(),
    }
    scores = {name: torch.where(scored, score, 0) for name, score in scores.items()}
    scores |= dict.fromkeys(("id_logprobs", "top_ids", "top_logprobs", "tail_logprob", "mask"))
    if top_k is not None:
        scores["top_ids"] = torch.where(scored[..., None], z.argsort(stable=True, descending=True)[..., :top_k], -1)
        scores["top_logprobs"] = _picked(z, scores["top_ids"], None)
    if ids is not None or top_k is not None:
        named = scores["top_ids"] if ids is None else torch.where(scored[..., None], ids, -1)
        scores["tail_logprob"] = torch.where(scored, _tail(z, named), 0)
    if use_support is not None:
        support = torch.where((use_support != 0)[..., None], support, -1)
    ids, support = (None if given is None else torch.where(scored[..., None], given, -1) for given in (ids, support))
    if ids is not None or support is not None:
        scores["logprobs"] = _picked(z, torch.where(scored, targets, -1)[..., None], support, use_support)[..., 0]
        scores["id_logprobs"] = None if ids is None else _picked(z, ids, support, use_support)
    return SimpleNamespace(**scores, is_top1=(z.argmax(-1) == targets) & scored)


def _project(hidden, weight, bias, labels, ignore_index=-100, vocab_size=None, low_rank=None, **_):
    labels = _or_all_scored(labels, hidden, ignore_index)
    hidden = torch.where((labels != ignore_index)[..., None], hidden.double(), 0)
    logits = hidden @ weight.double()[:vocab_size].T
    if low_rank is not None:
        logits = logits + _project(*low_rank, None, labels, ignore_index, vocab_size)
    return logits if bias is None else logits + bias.double()[:vocab_size]


def linear_logprobs(hidden, weight, labels, *, bias=None, **options):
    return token_logprobs(_project(hidden, weight, bias, labels, **options), labels, **options)


def linear_cross_entropy(
    hidden,
    weight,
    labels,
    *,
    bias=None,
    low_rank=None,
    reduction="mean",
    num_items_in_batch=None,
    token_weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    ignore_index=-100,
    vocab_size=None,
    **_,
):
    logits = _project(hidden, weight, bias, labels, ignore_index, vocab_size, low_rank)
    z, targets, scored = _transformed(logits, labels, logit_scale, softcap, temperature, ignore_index, vocab_size)
    losses = F.cross_entropy(
        z.flatten(0, -2) if z.ndim > 1 else z[None],
        targets.flatten(),
        reduction="none",
        label_smoothing=label_smoothing,
    )
    losses = losses.view(labels.shape) + z_loss * z.logsumexp(-1).square()
    losses = torch.where(scored, losses, 0)
    if token_weights is not None:
        losses = losses * torch.where(scored, token_weights.double(), 0)

    scores = token_logprobs(z.detach(), labels, ignore_index=ignore_index)
    metrics = {"nll": -scores.logprobs, "entropy": scores.entropy, "accuracy": scores.is_top1.double()}
    count = scored.sum()
    if reduction != "none":
        metrics = {name: metric.sum() / count.clamp_min(1) for name, metric in metrics.items()}
        losses = losses.sum()
    if reduction == "mean":
        losses = losses / (count.clamp_min(1) if num_items_in_batch is None else num_items_in_batch)
    return SimpleNamespace(loss=losses, num_tokens=count, per_token=scores, **metrics)


def _kl(log_a, log_b):
    present = log_a.exp() > 0
    return torch.where(present, log_a.exp() * (torch.where(present, log_a, 0) - torch.where(present, log_b, 0)), 0).sum(
        -1
    )


def divergence(log_p, log_q, beta):
    """Per token, from the student's and the teacher's log-probabilities."""
    if beta in (0, 1):
        return _kl(log_q, log_p) if beta == 0 else _kl(log_p, log_q)
    log_m = torch.logaddexp(log_p.clamp_min(-1e30) + math.log1p(-beta), log_q.clamp_min(-1e30) + math.log(beta))
    return beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)


def linear_jsd(
    hidden,
    weight,
    teacher_hidden=None,
    teacher_weight=None,
    *,
    teacher_logits=None,
    mask=None,
    labels=None,
    ignore_index=-100,
    beta=0.5,
    jsd_weight=1.0,
    tv_weight=0.0,
    ce_weight=0.0,
    bias=None,
    low_rank=None,
    teacher_bias=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
    reduction="mean",
    num_items_in_batch=None,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    vocab_size=None,
    **_,
):
    scored = torch.ones(hidden.shape[:-1], dtype=torch.bool, device=hidden.device) if mask is None else mask != 0
    scored = scored if labels is None else scored & (labels != ignore_index)
    labels = torch.where(scored, 0 if labels is None else labels, -100)

    def transformed(raw, scale, cap, temperature):
        return _transformed(raw, labels, scale, cap, temperature, -100, vocab_size)[0]

    raw = _project(hidden, weight, bias, labels, vocab_size=vocab_size, low_rank=low_rank)
    if teacher_logits is None:
        teacher_logits = _project(teacher_hidden, teacher_weight, teacher_bias, labels, vocab_size=vocab_size)
    z = transformed(raw, logit_scale, softcap, temperature)
    teacher = transformed(teacher_logits.detach(), teacher_logit_scale, teacher_softcap, temperature)
    log_p, log_q = _precise_log_softmax(z), _precise_log_softmax(teacher)
    untempered = _precise_log_softmax(transformed(raw, logit_scale, softcap, 1.0))
    terms = {
        "divergence": divergence(log_p, log_q, beta),
        "total_variation": (log_p.exp() - log_q.exp()).abs().sum(-1) / 2,
        "nll": -untempered.gather(-1, labels.long().clamp_min(0)[..., None])[..., 0],
    }
    loss = 0 * torch.where(z.isfinite(), z, 0).sum(-1)
    for factor, term in zip((jsd_weight, tv_weight, ce_weight), terms.values()):
        if torch.is_tensor(factor) or factor:
            factor = torch.as_tensor(factor, dtype=term.dtype, device=term.device)
            loss = loss + torch.where(scored, term, 0) * torch.where(scored, factor, 0)
    metrics = terms | {"agreement": (z.argmax(-1) == teacher.argmax(-1)).double()}
    metrics = {name: torch.where(scored, metric.detach(), 0) for name, metric in metrics.items()}
    metrics["entropy"], count = token_logprobs(z.detach(), labels).entropy, scored.sum()
    if reduction != "none":
        loss, metrics = loss.sum(), {name: metric.sum() / count.clamp_min(1) for name, metric in metrics.items()}
    if reduction == "mean":
        loss = loss / (count.clamp_min(1) if num_items_in_batch is None else num_items_in_batch)
    return SimpleNamespace(loss=loss, num_tokens=count, **metrics)


def linear_loss(hidden, weight, labels, loss_fn, data=(), **options):
    scores = linear_logprobs(hidden, weight, labels, **options)
    return SimpleNamespace(loss=loss_fn(scores, *data).sum(), per_token=scores)
