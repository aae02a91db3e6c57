"""Every snippet of the README and the manual runs as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from integration_tests.parity import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BIN = Path(sys.executable).parent
# How each command starts. The README's own are those that set up this very run.
DEMO, LLAMA, LAUNCH = "make demo ARGS", "python examples/train_llama.py", "keras-dist launch"
FILE, PRESET = "keras-dist dry-run my_model.py", "keras-dist dry-run ./my_preset"
MPIRUN, SMOLLM2 = "mpirun", "python examples/finetune_smollm2.py"
LONG, SEARCH = "python examples/finetune_long_context.py", "keras-dist search my_model.py"
POST = "python examples/post_training/"
RECIPES = ["chats", "dpo", "distillation", "qlora"]
CHECK = "keras-dist check"  # It has a file of its own.


def snippets(language, *pages):
    pattern = f"```{language}\n(.*?)```"
    return [code for page in pages for code in re.findall(pattern, page.read_text(), re.S)]


COMMANDS = "".join(snippets("sh", *PAGES[1:])).splitlines()


def command(start):
    (found,) = (line for line in COMMANDS if line.startswith(start))
    return found


def shell(line, folder=ROOT, **environment):
    # Make's variables point it at the environment that is running the tests.
    own = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": f"BIN={BIN} READY="}
    own |= {"PYTHONPATH": str(ROOT), **environment}
    options = {"cwd": folder, "env": os.environ | own, "timeout": 900, "text": True}
    done = subprocess.run(["bash", "-c", line], capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def test_every_command_has_a_test():
    starts = DEMO, LLAMA, LAUNCH, FILE, PRESET, MPIRUN, SMOLLM2, LONG, SEARCH, CHECK
    starts += tuple(POST + name for name in [*RECIPES, "grpo"])
    assert sorted(COMMANDS) == sorted(map(command, starts))


def run_snippets(pages, *markers):
    """Runs the snippets that have no marker or one of these, and returns the markers that ran."""
    script = """
        import re, sys, warnings
        import keras, keras_dist
        keras_dist.use_virtual_devices(4)
        warnings.simplefilter("error", keras_dist.LayoutWarning)
        for page in sys.argv[2:]:
            names = {"__name__": "__main__"}
            snippet = r"(?:<!-- (\\w+) only -->\\n)?```python\\n(.*?)```"
            for marker, code in re.findall(snippet, open(page).read(), re.S):
                if marker in ("", *sys.argv[1].split(",")):
                    exec(compile(code, page, "exec"), names)
                    print(f"ran a snippet <{marker}>")
            keras.backend.clear_session()
    """
    return re.findall(r"ran a snippet <(\w*)>", run_python(script, ",".join(markers), *pages))


@pytest.mark.slow(only=["README"], on="jax")
@pytest.mark.slow(only=["all"], on="tensorflow")
@pytest.mark.parametrize(("pages", "least"), [(PAGES[:1], 1), (PAGES, 8)], ids=["README", "all"])
def test_python_snippets(pages, least):
    assert len(run_snippets(pages, keras.backend.backend())) >= least


@pytest.mark.keras_hub
@pytest.mark.backend("jax")
def test_python_snippets_with_keras_hub():
    pages = [ROOT / f"docs/{name}.md" for name in ("post-training", "generation", "small-gpus")]
    assert run_snippets(pages, "keras_hub").count("keras_hub") == 6


@pytest.mark.slow(on="tensorflow")
def test_launching_the_script_for_many_hosts(tmp_path):
    (tmp_path / "train.py").write_text(snippets("python", ROOT / "docs/many-hosts.md")[0])
    printed = shell(command(LAUNCH), tmp_path)
    assert all(f"[{index}] Process {index} of 2 is done." in printed for index in range(2))


@pytest.mark.backend("jax")
def test_dry_run_of_a_file(tmp_path):
    (tmp_path / "my_model.py").write_text(snippets("python", ROOT / "docs/dry-runs.md")[0])
    assert re.search("fits.*temporaries.*MFU", shell(command(FILE), tmp_path), re.S)


@pytest.mark.backend("jax")
def test_search_from_a_shell(tmp_path):
    (tmp_path / "my_model.py").write_text(snippets("python", ROOT / "docs/dry-runs.md")[0])
    found = json.loads(shell(f"{command(SEARCH)} --json", tmp_path))
    assert found["fits"] and found["ways"][0]["report"]["compiled_for"] == "h100"
    assert {each["across"]["fsdp"] for each in found["ways"]} == {1, 2}
    printed = shell(f"{command(SEARCH)} --memory-limit 100KiB; test $? = 1", tmp_path)
    assert re.search(r"Nothing fits\. About [\d,]+ devices would", printed)


@pytest.mark.keras_hub
@pytest.mark.slow(on="tensorflow")
def test_long_context_example_learns():
    losses = list(map(float, re.findall(r"mean loss (\S+)", shell(command(LONG)))))
    assert len(losses) == 3 and losses[2] < losses[0]


@pytest.mark.backend("jax")
@pytest.mark.keras_hub
def test_dry_run_of_a_preset_reads_no_weights(tmp_path):
    from keras_hub.models import LlamaBackbone

    backbone = LlamaBackbone(256, 1, 2, 128, 128, 2)
    backbone.save_to_preset(str(tmp_path / "my_preset"))
    (tmp_path / "my_preset/model.weights.h5").unlink()
    report = json.loads(shell(f"{command(PRESET)} --json", tmp_path))
    assert report["fits"]
    adapters = report["optimizer_bytes"] / 2
    assert 0 < adapters < report["weight_bytes"] / 4
    assert report["weight_bytes"] - adapters == pytest.approx(backbone.count_params() / 2, rel=0.03)


@pytest.mark.backend("jax")
@pytest.mark.keras_hub
def test_llama_example_finds_its_step_in_the_cache_on_a_restart(tmp_path):
    entries = []
    for _ in range(2):
        assert "examples_per_second" in shell(f'{command(LLAMA)} --cache "$CACHE"', CACHE=tmp_path)
        steps = tmp_path.glob("*train_step*cache")
        entries.append({path: path.stat().st_mtime_ns for path in steps})
    assert len(entries[0]) == 1 and entries[1] == entries[0]


def byte_tokenizer(kind):
    from keras_hub.src.tokenizers.byte_pair_tokenizer import bytes_to_unicode

    tokens = ["<|endoftext|>", "<|im_end|>", "th", *bytes_to_unicode()[1]]
    return kind({token: number for number, token in enumerate(tokens)}, ["t h"])


def tiny_smollm2(folder):
    from keras_hub import models

    from examples.finetune_smollm2 import save_preset

    backbone = models.Llama3Backbone(260, 2, 2, 16, 32, 2, tie_word_embeddings=True)
    preprocessor = models.Llama3CausalLMPreprocessor(byte_tokenizer(models.Qwen3Tokenizer))
    save_preset(models.Llama3CausalLM(backbone, None), preprocessor, str(folder))
    return {"OPTIONS": f"--preset {folder} --sequence-length 16"}


def tiny_gpt2(folder):
    from keras_hub import models

    preprocessor = models.GPT2CausalLMPreprocessor(byte_tokenizer(models.GPT2Tokenizer))
    models.GPT2CausalLM(models.GPT2Backbone(260, 1, 2, 16, 32), preprocessor).save_to_preset(folder)
    return {"OPTIONS": f"--preset {folder} --max-length 32"}


OPTIMIZED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": "", "OPTIONS": ""}


@pytest.mark.slow(only=["pretrained"])
@pytest.mark.keras_hub
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("model", ["tiny", "pretrained"])
@pytest.mark.slow(on="tensorflow")
def test_smollm2_resumes_and_its_preset_needs_no_keras_dist(model, tmp_path):
    line = command(SMOLLM2).replace(" smollm2 ", ' "$FOLDER" $OPTIONS ')
    options = tiny_smollm2(tmp_path / "tiny") if model == "tiny" else OPTIMIZED
    # The example dies of a broken pipe when it prints its fourth step.
    first = shell(f"{line} | sed '/^Step 3/q'", FOLDER=tmp_path, **options)
    assert not (tmp_path / "preset").exists()
    second = shell(line, FOLDER=tmp_path, **options)
    before, after = (re.findall(r"Step (\d): mean loss (\S+)", text) for text in (first, second))
    assert [step for step, _ in before + after] == list("12334") and before[-1] == after[0]
    script = """
        import sys
        sys.modules["keras_dist"] = None
        import keras_hub
        model = keras_hub.models.CausalLM.from_preset(sys.argv[1])
        model.compile(sampler="greedy")
        print(model.generate("The capital of France is", max_length=int(sys.argv[2])))
    """
    length = 32 if model == "tiny" else 10  # The tiny model's tokens are bytes.
    generated = run_python(script, tmp_path / "preset", length)
    assert "The capital of France is" in generated
    if model == "pretrained":
        assert re.search(r"Loss: fused.*Rematerialized: of 30 blocks", second, re.S)
        assert "Paris" in generated


@pytest.mark.slow(but=["10"])
@pytest.mark.keras_hub
@pytest.mark.parametrize(("steps", "least"), [(10, 0.2), (40, 0.8)], ids=["10", "40"])
@pytest.mark.slow(on="tensorflow")
def test_reward_rises_under_grpo(steps, least):
    printed = shell(f"{command(POST + 'grpo')} --steps {steps}")
    rewards = list(map(float, re.findall(r"mean reward (\S+)", printed)))
    assert rewards[0] < 0.2 and rewards[-1] > least


def tiny_hugging_face(folder):
    import tokenizers
    from keras_hub import models

    keras.utils.set_random_seed(0)
    backbone = models.Llama3Backbone(300, 2, 2, 16, 32, 2, tie_word_embeddings=True)
    # New weights predict almost evenly, so a student's divergence would print as 0.
    backbone.set_weights([x * 10 if x.ndim > 1 else x for x in backbone.get_weights()])
    models.Llama3CausalLM(backbone, None).export_to_transformers(str(folder))
    (tokenizer := tokenizers.ByteLevelBPETokenizer()).train_from_iterator(
        ["user\nAdd and.assistant\nTotal: The sum of is"] * 2,
        special_tokens=["<|im_start|>", "<|im_end|>"],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"OPTIONS": f"--model {folder} --steps 4 --backup-every 2"}


@pytest.mark.slow(but=["tiny-chats"])
@pytest.mark.slow(on="tensorflow")
@pytest.mark.keras_hub
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", ["tiny", "pretrained"])
def test_post_training_improves_resumes_and_exports(model, recipe, tmp_path):
    from keras_hub.models import Backbone

    line = f'{command(POST + recipe).rpartition(" ")[0]} "$FOLDER" $OPTIONS'
    options = OPTIMIZED | {"OPTIONS": "--steps 4 --backup-every 2"}
    options = tiny_hugging_face(tmp_path / "tiny") if model == "tiny" else options
    first = shell(f"{line} | sed '/^Step 3/q'", FOLDER=tmp_path, **options)
    second = shell(line, FOLDER=tmp_path, **options)
    before, after = (re.findall(r"Step (\d): mean loss (\S+)", text) for text in (first, second))
    assert [step for step, _ in before + after] == list("12334") and before[-1] == after[0]
    start, end = map(float, re.findall(r"held-out .* (\S+)\n", second))
    assert end < start
    assert (tmp_path / ("tuned.lora.h5" if recipe == "qlora" else "export/tokenizer.json")).exists()
    assert recipe == "qlora" or Backbone.from_preset(str(tmp_path / "export")).count_params()


@pytest.mark.slow(only=["pretrained"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("model", ["tiny", "pretrained"])
@pytest.mark.slow(on="tensorflow")
def test_demo_fits_on_a_screen_and_matches_one_device(model, tmp_path):
    options = tiny_gpt2(str(tmp_path)) if model == "tiny" else OPTIMIZED
    sharded, plain = (
        shell(command(DEMO).replace("--no-dropout", f"--no-dropout $OPTIONS {last}"), **options)
        for last in ("", "--one-device")
    )
    assert re.search("'fsdp'.*per device.*Before:.*Losses:.*Generated:", sharded, re.S)
    assert len(sharded.splitlines()) <= 40

    def losses(text):
        return list(map(float, re.search(r"Losses: ([\d.\s]*)", text)[1].split()))

    assert len(losses(plain)) == 3
    np.testing.assert_allclose(losses(sharded), losses(plain), rtol=0, atol=1e-3)
    assert sharded.partition("Generated:")[2] == plain.partition("Generated:")[2] != ""
