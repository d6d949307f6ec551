"""`model.generate` on the device, against the same model on the CPU."""

import contextlib
import copy
import threading
import warnings

import peft
import pytest
import torch
import torch_xla.debug.metrics as met
import transformers
from test_accelerate_launch import TRANSFORMERS_4, with_oldest
from torch.distributed.fsdp import fully_shard
from transformers.models.auto import modeling_auto

from torch_xla_ext.integrations.transformers.generation import route

from accelerate_helpers import start
from generation_helpers import (
    CACHE,
    IS_5,
    VOCABULARY,
    assert_generate_alike,
    on_xla,
    pair,
    prompts,
    tiny,
)
from harness import compiles, needs_dtensor, on_ranks, on_shared_ranks, shared_dir

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
EAGER = {"attn_implementation": "eager"}
on_one_rank = on_shared_ranks(1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def slow_routes():
    """Yields a list, which at the end holds the warnings about the slow route."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (texts := [])
    texts += [str(x.message) for x in caught if ".generate is slow" in str(x.message)]


def assert_fast_and_alike(models, inputs, **options):
    with slow_routes() as warned:
        outputs = assert_generate_alike(models, inputs, **options)
    assert warned == []
    return outputs


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("mistral", {}),  # Its window holds 5 tokens.
        ("t5", {}),
        slow("llama", {"num_key_value_heads": 1}),
        slow("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        slow("gpt2", EAGER),
        slow("mistral", EAGER),
        slow("gemma2", EAGER),
        slow("gemma3_text", {}),
        slow("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        slow("qwen3", {}),
        slow("falcon", {"alibi": True}),
        *(slow(kind, {}) for kind in ("falcon", "opt", "gpt_neox", "gptj", "bloom", "phi3")),
        *(slow(kind, {}) for kind in ("bart", "mbart", "marian", "pegasus", "mt5")),
        *[slow("mixtral", {}), slow("mixtral", {"experts_implementation": "batched_mm"})] * IS_5,
    ],
    ids=str,
)
@on_one_rank
def test_an_architecture_gives_the_cpus_logits_and_stops_compiling(rank, world, kind, settings):
    models = pair(kind, **settings)
    assert_fast_and_alike(models, prompts(models[0], 3, 9), max_new_tokens=4, **WITH_LOGITS)
    before = compiles()
    assert_fast_and_alike(models, prompts(models[0], 14, 6), max_new_tokens=12, **WITH_LOGITS)
    assert compiles() == before


@pytest.mark.parametrize("kind", ["llama", slow("bart")])
@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(3, 12))},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"num_beams": 2, "eos_token_id": 7, "return_dict_in_generate": True, "output_scores": True},
        slow({"num_beams": 2, "do_sample": True, "no_repeat_ngram_size": 2}),
        slow({"use_cache": False, **WITH_LOGITS}),
        slow({"cache_implementation": "static", "min_new_tokens": 4, "eos_token_id": 7}),
    ],
    ids=lambda options: " ".join(options),
)
@on_one_rank
def test_a_search_gives_the_cpus_tokens_and_stops_compiling(rank, world, kind, options):
    models = pair(kind)
    assert_fast_and_alike(models, prompts(models[0], 3, 9), max_new_tokens=5, **options)
    before = compiles()
    assert_fast_and_alike(models, prompts(models[0], 14, 6), max_new_tokens=12, **options)
    assert compiles() == before


@on_one_rank
def test_greedy_search_reads_only_the_tokens(rank, world):
    model, sizes = tiny("llama").to("xla"), []
    inputs = on_xla(prompts(model, 3, 9))
    for options in ({}, {"do_sample": True}):
        met.clear_metrics()
        model.generate(**inputs, max_new_tokens=16, **options)
        sizes.append(met.metric_data("InboundData")[1])
    logits = 16 * 2 * VOCABULARY * 4
    assert sizes[0] < logits / 8 and logits <= sizes[1] < logits * 1.1


@pytest.mark.slow
@on_one_rank
def test_greedy_search_takes_the_first_of_equal_logits(rank, world):
    model = tiny("llama")
    model.lm_head.weight.data[25:] = model.lm_head.weight.data[:25]
    models = model, copy.deepcopy(model).to("xla")
    expected, _ = assert_fast_and_alike(models, prompts(model, 9), max_new_tokens=12)
    assert expected[0, 9:].max() < 25


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 64])
@pytest.mark.parametrize("kind", ["mistral", "t5"])
@on_one_rank
def test_prompts_at_the_edge_of_a_bucket(rank, world, kind, length):
    models = pair(kind)
    inputs = {"inputs": prompts(models[0], length)["input_ids"]}
    assert_fast_and_alike(models, inputs, max_new_tokens=3, **WITH_LOGITS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "opt", "gptj", "bart", "marian"])
@on_one_rank
def test_a_table_of_positions_can_be_used_to_its_end(rank, world, kind):
    models = pair(kind, max_position_embeddings=40, **EAGER)
    assert_fast_and_alike(models, prompts(models[0], 35, 20), max_length=41, **WITH_LOGITS)


@pytest.mark.parametrize("options", [{}, slow({"num_beams": 2})])
@on_one_rank
def test_a_position_or_token_that_does_not_exist_raises(rank, world, options):
    model = tiny("gpt2", n_positions=12).to("xla")
    with pytest.raises(ValueError, match="after 13 tokens hold NaN"):
        model.generate(**on_xla(prompts(model, 9)), max_new_tokens=6, **options)
    with pytest.raises(ValueError, match="after 2 tokens hold NaN"):
        model.generate(torch.tensor([[3, VOCABULARY]]).to("xla"), max_new_tokens=6, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@on_one_rank
def test_the_cache_grows_past_its_first_size_and_past_the_trained_length(rank, world, options):
    models = pair("llama", max_position_embeddings=520)
    assert_fast_and_alike(models, prompts(models[0], 250), max_new_tokens=280, **options)


@pytest.mark.slow
@on_one_rank
def test_a_far_max_length_takes_no_memory(rank, world):
    models = pair("llama", max_position_embeddings=2**40)
    inputs = prompts(models[0], 5)
    assert_fast_and_alike(models, inputs, max_length=2**40, eos_token_id=list(range(20)))


@pytest.mark.slow
@on_one_rank
def test_phi3_changes_its_rotary_embedding_on_the_way(rank, world):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    sizes = {"max_position_embeddings": 64, "original_max_position_embeddings": 12}
    reference, model = pair("phi3", rope_scaling=rope, **sizes)
    inputs = prompts(reference, 9) | {"max_new_tokens": 8}
    expected = reference.generate(**inputs, use_cache=False)
    assert model.generate(**on_xla(inputs)).tolist() == expected.tolist()


@pytest.mark.slow
@on_one_rank
def test_other_kinds_of_prompt(rank, world):
    options = {"max_new_tokens": 4, **WITH_LOGITS}
    for kind in ("gpt2", "t5"):
        inputs = prompts((models := pair(kind))[0], 3, 9)
        embedded = models[0].get_input_embeddings()(inputs["input_ids"]).detach()
        mask = inputs["attention_mask"]
        assert_fast_and_alike(
            models, {"inputs_embeds": embedded, "attention_mask": mask}, **options
        )
        assert_fast_and_alike(models, {"input_ids": inputs["input_ids"]}, **options)
        if kind == "gpt2":
            assert_fast_and_alike(models, inputs | {"token_type_ids": mask * 2}, **options)
            assert_fast_and_alike(models, inputs | {"attention_mask": mask.flip(1)}, **options)
            assert_fast_and_alike(models, prompts(models[0], 0, 9), **options)
            assert_fast_and_alike(models, {}, **options)
        else:
            begun = {"decoder_input_ids": torch.tensor([[1, 5, 6], [1, 7, 8]])}
            assert_fast_and_alike(models, inputs | begun | {"labels": mask}, **options)
            expected = models[0].generate(**inputs, max_new_tokens=4)
            encoded = models[1].get_encoder()(**on_xla(inputs))
            got = models[1].generate(
                encoder_outputs=encoded, attention_mask=on_xla(mask), max_new_tokens=4
            )
            assert got.tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
@on_one_rank
def test_whisper(rank, world, beams):
    models, sound = pair("whisper", max_target_positions=20), torch.randn(2, 8, 16)
    inputs = {"input_features": sound, "decoder_input_ids": torch.tensor([[1, 4, 5]] * 2)}
    assert_fast_and_alike(models, inputs, max_new_tokens=17, num_beams=beams)


@pytest.mark.parametrize("kind", ["mistral", slow("t5")])
@on_one_rank
def test_the_returned_cache_has_no_padding(rank, world, kind):
    models = pair(kind)
    outputs = assert_fast_and_alike(
        models, prompts(models[0], 3, 9), max_new_tokens=4, **WITH_LOGITS
    )
    expected, got = (copy.deepcopy(each[CACHE]) for each in outputs)
    assert got.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(got, expected, strict=True):
        for mine, other in zip(ours, theirs, strict=True):
            mine = mine.cpu() if torch.is_tensor(mine) else mine
            torch.testing.assert_close(mine, other, atol=1e-3, rtol=1e-3)


class Collect:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@on_one_rank
def test_callbacks_see_no_padding_and_may_keep_tensors_on_the_device(rank, world):
    def run(model):
        streamer, device = Collect(), model.device
        bias = torch.linspace(0, 3, VOCABULARY).to(device)
        counts, stops = torch.zeros(VOCABULARY).to(device), torch.arange(4).to(device)

        def process(tokens, scores):
            streamer.put(tokens)
            counts[tokens[:, -1]] += 1
            return scores + bias - counts

        def stop(tokens, scores):
            return torch.isin(tokens[:, -1], stops)

        inputs = {name: x.to(device) for name, x in prompts(model, 3, 9).items()}
        inputs |= {"logits_processor": [process], "stopping_criteria": [stop], "streamer": streamer}
        thread = threading.Thread(target=model.generate, kwargs=inputs | {"max_new_tokens": 8})
        thread.start()
        thread.join()
        return streamer.seen, counts.tolist()

    expected, got = map(run, pair("llama"))
    assert got == expected and got[0][-1] == "end"


@pytest.mark.slow
@on_one_rank
def test_a_processor_may_call_the_model(rank, world):
    def run(model):
        def contrast(tokens, scores):
            return scores - model(tokens[:, -2:]).logits[:, -1] / 2

        inputs = prompts(model, 9)["input_ids"].to(model.device)
        return model.generate(inputs, max_new_tokens=4, logits_processor=[contrast]).tolist()

    expected, got = map(run, pair("llama"))
    assert got == expected


@pytest.mark.parametrize(
    ("kind", "task"), [("llama", "CAUSAL_LM"), slow("t5", "SEQ_2_SEQ_LM")], ids=["llama", "t5"]
)
@on_one_rank
def test_lora(rank, world, kind, task):
    model = peft.get_peft_model(
        tiny(kind), peft.LoraConfig(task_type=task, init_lora_weights=False)
    ).eval()
    models = model, copy.deepcopy(model).to("xla")
    assert_fast_and_alike(models, prompts(model, 3, 9), max_new_tokens=4, **WITH_LOGITS)


ADAPTERS = {
    "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "activated": peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[3]
    ),
}


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        ("gpt2", {"output_hidden_states": True, **WITH_LOGITS}, "`output_hidden_states` is set"),
        # With transformers 4 it would import the `kernels` that is installed for version 5.
        *[slow("mamba", {}, "static cache")] * IS_5,
        slow("mpt", {}, "static cache"),
        slow("gpt2", {"guidance_scale": 1.5}, "`guidance_scale` is set"),
        slow("gpt2", {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        slow("prompt tuning", {}, "prompt learning"),
        slow("activated", {}, "activated LoRA"),
    ],
)
@on_one_rank
def test_the_slow_route_says_why_once(rank, world, make, options, reason):
    model = tiny("llama" if make in ADAPTERS else make)
    model = peft.get_peft_model(model, ADAPTERS[make]).eval() if make in ADAPTERS else model
    models = model, copy.deepcopy(model).to("xla")
    with slow_routes() as warned:
        for _ in range(2):
            assert_generate_alike(models, prompts(model, 3), max_new_tokens=2, **options)
    assert len(warned) == 1 and reason in warned[0]


@pytest.mark.slow
@on_one_rank
def test_an_assistant_adds_no_warning(rank, world):
    def run(model):
        inputs = prompts(model, 3)["input_ids"].to(model.device)
        assistant = copy.deepcopy(model)
        return model.generate(inputs, max_new_tokens=3, assistant_model=assistant).tolist()

    with slow_routes() as warned:
        expected, got = map(run, pair("opt"))
    assert got == expected
    assert len(warned) == 1 and "assisted generation" in warned[0]


@pytest.mark.slow
@on_one_rank
def test_a_returned_cache_can_go_on(rank, world):
    def run(model):
        inputs = prompts(model, 9)["input_ids"].to(model.device)
        first = model.generate(inputs, max_new_tokens=3, return_dict_in_generate=True)
        return model.generate(first.sequences, max_new_tokens=2, **{CACHE: first[CACHE]}).tolist()

    with slow_routes() as warned:
        expected, got = map(run, pair("mistral"))
    assert got == expected
    assert len(warned) == 1 and "a cache of your own" in warned[0]


@pytest.mark.parametrize(
    "is_sharded", [False, pytest.param(True, marks=[pytest.mark.slow, needs_dtensor])]
)
@on_ranks(2)
def test_synced_ranks_with_different_lengths(rank, world, is_sharded):
    models, calls = pair("llama"), []
    if is_sharded:
        for module in (*models[1].model.layers, models[1]):
            fully_shard(module)
    models[1].register_forward_hook(lambda *_: calls.append(None))
    inputs = prompts(models[0], 5 + 30 * rank) | {"max_new_tokens": 2 + 3 * rank}
    got = models[1].generate(**on_xla(inputs), synced_gpus=True)
    assert got.tolist() == models[0].generate(**inputs).tolist()
    assert len(calls) == 5


@pytest.mark.slow
@needs_dtensor
@on_ranks(2, backend=None, by_ordinal=True)
def test_tensor_parallel(rank, world):
    accelerator = start()
    reference = tiny("llama")
    reference.save_pretrained(shared_dir())
    accelerator.wait_for_everyone()
    models = reference, type(reference).from_pretrained(shared_dir(), tp_plan="auto")
    assert_fast_and_alike(models, prompts(reference, 3, 9), max_new_tokens=4)
    before = compiles()
    assert_fast_and_alike(models, prompts(reference, 14, 6), max_new_tokens=12)
    assert compiles() == before


@pytest.mark.slow
@pytest.mark.ci
@on_ranks(1)
def test_the_padding_changes_no_architecture_that_takes_the_fast_route(rank, world):
    """With CPU tensors, which need no compiles, for every model that can be made small."""
    classes = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    classes |= modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    cases = [((3, 9), {}), ((29,), {}), ((5, 9), {"num_beams": 2}), ((4, 7), {"use_cache": False})]
    common, compared, wrong = {"max_new_tokens": 8, **WITH_LOGITS}, [], []
    for kind, name in classes.items():
        try:
            if not getattr(transformers, name)._can_compile_fullgraph:
                continue
            if route._obstacle_in_model(model := tiny(kind)):
                continue
            calls = [prompts(model, *lengths) | options | common for lengths, options in cases]
            expected = [model.generate(**call).logits for call in calls]
        except Exception:  # These sizes do not suit it. The count below limits such models.
            continue
        compared.append(kind)
        for call, logits in zip(calls, expected, strict=True):
            got = route.generate(transformers.GenerationMixin.generate, model, **call).logits
            if not torch.allclose(torch.stack(got), torch.stack(logits), 1e-3, 1e-3):
                wrong.append(kind)
    assert wrong == []
    assert len(compared) >= (100 if IS_5 else 45), compared


@pytest.mark.slow
def test_transformers_4():
    with_oldest(__file__, "-m", "", "-k", "not test_transformers_4", folder=TRANSFORMERS_4)
