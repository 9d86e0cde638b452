"""Stand-ins, in torch, for the operations of vLLM 0.35's standalone CPU runner that 0.32's libraries lack.

They keep the runner's books: which token, position and cache slot each row of a batch has. None of them reads or
writes KV. They know nothing of drafts, penalties or any sampling but greedy.

In all of them `requests` has each row's index into the runner's tables, and `starts` has where its tokens begin.
"""

import torch


def _spread(requests, starts):
    """For each token of the batch, its request and how many of that request's tokens come before it in this step."""
    starts = starts[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests.long()[rows], torch.arange(len(rows)) - starts[rows]


def gather_block_table(table, output, requests, page_counts, _padded_rows):
    in_use = torch.arange(table.shape[1]) < page_counts[requests, None]
    output[: len(requests)] = table[requests] * in_use


def compute_slot_mapping(table, slots, requests, starts, positions, page_tokens, enabled, no_slot):
    slots[:] = no_slot
    if enabled:
        owners, _ = _spread(requests, starts)
        places = positions[: len(owners)]
        slots[: len(owners)] = table[owners, places // page_tokens] * page_tokens + places % page_tokens


def prepare_prefill_inputs(inputs, _next_for_drafter, requests, starts, tokens, prefill_lengths, computed):
    owners, offsets = _spread(requests, starts)
    in_prefill = computed[owners] < prefill_lengths[owners]
    inputs[: len(owners)][in_prefill] = tokens[owners, computed[owners] + offsets][in_prefill]


def prepare_pos_seq_lens(requests, starts, computed, positions, lengths):
    owners, offsets = _spread(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths[:] = 0
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


def combine_sampled_and_draft_tokens(inputs, requests, last_sampled, starts, lengths, prefill_lengths, *_of_drafts):
    """Returns the rows whose logits are wanted."""
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    inputs[ends[decoding]] = last_sampled.flatten()[requests[decoding]].to(inputs.dtype)
    return ends


def post_update(requests, computed, last_sampled, _bins, sampled, sampled_counts, _rejected, starts, tokens, lengths):
    present = requests >= 0
    if starts is not None:
        computed[requests[present]] += starts[: len(requests) + 1].diff()[present]
    grown = present & (sampled_counts > 0)
    owners, new = requests[grown], sampled[grown, 0]
    last_sampled.view(-1)[owners] = new.to(last_sampled.dtype)
    tokens[owners, lengths[owners]] = new.to(tokens.dtype)
    lengths[owners] += 1


def gumbel_sample(logits, requests, temperatures, *_of_noise):
    assert not temperatures[requests].any(), "only greedy sampling has a stand-in"
    return logits.argmax(dim=-1)


STAND_INS = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    gumbel_sample,
)
