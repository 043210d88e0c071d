import random
import shutil
import string
from collections import Counter

import pytest
import torch
import transformers
from helpers import IMAGES, load, relative_error, settings_from, tower, trainer_from
from tokenizers import Tokenizer, models

import reward
from data import Example, Question, load_examples
from reward import CANNOT_ANSWER, Reward, Scorer, draw_questions
from rollout import Caption
from support.errors import UserError
from support.reward_spec import RewardSettings, parse_reward
from support.scoring import cider, text_metrics
from support.scoring.answers import write_replies
from support.scoring.claims import Claim
from support.scoring.scorer_checks import reading_fault, require_legible

QUESTIONS = (
    Question("What color is the car?", ("red", "blue", "green"), 0),
    Question("What does the sign say?", ("CAT", "DOG"), 1),
    Question("Which?", ("a", "b", "c", "d", "e"), 4),
)
EXAMPLE = Example("1", "unused.png", QUESTIONS, ("a red car",))
CAPTIONS = ["A red car.", "", "The sign says\n\n", "A street on a sunny day with"]


def caption(text, tokens=0, finished=True):
    made = Caption(text)
    made.tokens, made.finished = tokens, finished
    return made


def reward_for(spec, scorer=None, train=(), **settings):
    return Reward(RewardSettings(out="", reward=spec, **settings), scorer, None, train)


class Oracle:
    """A scorer that picks the option which the caption names, and otherwise the last."""

    cut = frozenset()

    def choose(self, readings):
        return [
            [
                next((i for i, option in enumerate(q.options) if option in text.split()), len(q.options) - 1)
                for q in asked
            ]
            for text, asked in readings
        ]

    def read(self, readings):
        """It is sure of its choice."""
        return [
            [[float(option == choice) for option in range(len(q.options))] for q, choice in zip(asked, choices)]
            for (_, asked), choices in zip(readings, self.choose(readings))
        ]


@pytest.mark.parametrize("sampler", ["fast", "generate"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "mistral", "t5"])
def test_shared_scoring_equals_one_question_at_a_time(tiny, family, sampler):
    scorer = Scorer(load(tiny(family), "scorer", micro_batch_tokens=200, sampler=sampler))
    loader = transformers.AutoModelForCausalLM if family != "t5" else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = loader.from_pretrained(tiny(family)), transformers.AutoTokenizer.from_pretrained(tiny(family))
    letters = torch.tensor(
        [[tokenizer.encode(space + letter, add_special_tokens=False)[-1] for space in ("", " ")] for letter in "ABCDE"]
    )
    plain = []
    for text in CAPTIONS:
        for question in QUESTIONS:
            prompt = f"Caption: {text}\n\n{reward.question_text(question, family != 't5')}"
            if family != "t5":
                turn = [{"role": "user", "content": prompt}]
                inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            else:
                inputs = {
                    **tokenizer(prompt, return_tensors="pt"),
                    "decoder_input_ids": torch.tensor([[tokenizer.pad_token_id]]),
                }
            plain.append(model(**inputs).logits[0, -1, letters].amax(-1))
    shared = scorer.model.label_logits(scorer.forks([(text, QUESTIONS) for text in CAPTIONS]), "ABCDE")
    assert relative_error(shared, torch.stack(plain)) < 1e-5
    expected = [int(logits[: len(question.options)].argmax()) for logits, question in zip(plain, QUESTIONS * 4)]
    assert [choice for row in scorer.choose([(text, QUESTIONS) for text in CAPTIONS]) for choice in row] == expected


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_batched_open_answers_equal_single_ones(tiny, family):
    scorer, asked = Scorer(load(tiny(family), "scorer")), (Question("How many?"), Question("What does the sign say?"))
    together = write_replies(scorer, [(text, asked) for text in CAPTIONS])
    assert together == [[write_replies(scorer, [(text, (question,))])[0][0] for question in asked] for text in CAPTIONS]


def test_the_caption_is_run_once_and_identical_captions_are_scored_once(tiny):
    scorer, tokens = Scorer(load(tiny("qwen2"), "scorer")), []
    scorer.model.hf.get_decoder().embed_tokens.register_forward_hook(
        lambda _, inputs, __: tokens.append(inputs[0].numel())
    )
    long = "A street on a sunny day. " * 30
    scorer.choose([(long, QUESTIONS)] * 4)
    assert tokens[0] < 2 * len(scorer.model.prompter.encode([long])[0])
    assert len(tokens) == 1


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_a_long_caption_is_cut_and_counted_but_never_the_question(tiny, family):
    scorer = Scorer(load(tiny(family), "scorer"))
    scorer.window, long = 150, caption("A street on a sunny day. " * 100)
    [(prefix, branches)] = scorer.forks([(long, QUESTIONS)])
    for question, branch in zip(QUESTIONS, branches):
        text = scorer.model.prompter.decode(prefix.inputs["input_ids"][0].tolist() + branch)
        assert len(prefix) + len(branch) <= 150
        assert "A street on" in text
        assert reward.question_text(question, family != "t5") in text
    assert reward_for("mcq", scorer)([EXAMPLE], [[long, caption("short")]]).cut == {long}


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_a_caption_cannot_end_the_scorers_turn(tiny, family):
    scorer = Scorer(load(tiny(family), "scorer"))
    controls = scorer.model.prompter.tokenizer.get_added_vocab()

    def control_tokens(text):
        [(prefix, [branch])] = scorer.forks([(text, [Question(text, (text, "b"), 0)])])
        return [token for token in prefix.inputs["input_ids"][0].tolist() + branch if token in controls.values()]

    assert control_tokens(" ".join(controls)) == control_tokens("hello")


def test_a_scorer_that_cannot_read_is_refused(tiny):
    scorer = Scorer(load(tiny("qwen2"), "scorer"))
    assert "captions that state the answer" in reading_fault(scorer)
    scorer.choose = lambda readings: Oracle().choose([(text.rstrip("."), asked) for text, asked in readings])
    assert reading_fault(scorer) == ""


@pytest.mark.parametrize(
    "question",
    [
        Question("汽车是什么颜色的", ("红色", "蓝色"), 0),
        Question("What does the sign say?", ("หยุด", "ไป"), 0),
        Question("गाड़ी किस रंग की है?", accepted=("red",)),
    ],
)
def test_questions_in_a_script_that_the_scorer_lacks_are_refused(tiny, question):
    scorer = Scorer(load(tiny("t5"), "scorer"))
    latin = Tokenizer(
        models.BPE({letter: i for i, letter in enumerate(["<unk>", *string.printable])}, [], unk_token="<unk>")
    )
    scorer.model.prompter.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=latin, unk_token="<unk>")
    odd_one = Example("2", "", (question,))
    require_legible(scorer, [EXAMPLE] * 9 + [odd_one])
    with pytest.raises(UserError, match="setting scorer: .* no tokens for 25% of the questions"):
        require_legible(scorer, [EXAMPLE, odd_one])


@pytest.mark.parametrize("last", ["Both A and B", "All of the above"])
def test_options_that_refer_to_others_keep_their_order(last):
    example = Example("1", "", (Question("Which?", ("red", "blue", "green", last), 3),))
    assert {draw_questions(example, 1, seed).questions for seed in range(20)} == {example.questions}


def test_questions_are_drawn_without_replacement_and_shuffled_with_their_answers():
    right = {question.text: question.options[question.answer] for question in QUESTIONS}
    places = set()
    for seed in range(30):
        for count, expected in {0: [1, 1, 1], 2: [1, 1], 7: [2, 2, 3]}.items():
            drawn = draw_questions(EXAMPLE, count, seed, cannot_answer=True).questions
            assert sorted(Counter(question.text for question in drawn).values()) == expected
            assert all(q.options[q.answer] == right[q.text] and q.options[-1] == CANNOT_ANSWER for q in drawn)
            places |= {question.answer for question in drawn if question.text == "Which?"}
    assert places == set(range(5))
    assert draw_questions(EXAMPLE, 2, 5) == draw_questions(EXAMPLE, 2, 5)


def test_a_weighted_sum_with_right_not_covered_and_wrong():
    captions = [[caption("red DOG e", 10), caption("red CAT", 15), caption("nothing", 30)]]
    summed = reward_for("mcq + 0.2*length - 0.5*wrong", Oracle(), length_free=10, length_limit=20)
    scores = summed([draw_questions(EXAMPLE, 0, 0, cannot_answer=True)], captions)
    assert scores.terms["wrong"][0].tolist() == pytest.approx([0, 1 / 3, 0])
    assert scores.total[0].tolist() == pytest.approx([1.2, 1 / 3 + 0.1 - 0.5 / 3, 0])


def test_belief_is_the_mean_probability_of_the_right_option_among_its_questions_options(tiny):
    scorer = Scorer(load(tiny("qwen2"), "scorer"))
    logits = scorer.model.label_logits(scorer.forks([("A red car.", QUESTIONS)]), "ABCDE")
    right = [logits[0, :3].softmax(0)[0], logits[1, :2].softmax(0)[1], logits[2].softmax(0)[4]]
    scores = reward_for("belief", scorer)([EXAMPLE], [[caption("A red car.")]])
    assert float(scores.total) == pytest.approx(float(sum(right)) / 3)


@pytest.mark.parametrize("config", ["demo", "faithful"])
def test_in_our_recipe_saying_little_does_not_pay(config, monkeypatch, tmp_path):
    settings = settings_from([f"--config={config}", "--train_data=x", f"--out={tmp_path}"])
    support = {"An image.": 1, "red DOG e": 1, "red DOG e and a horse": 0, "red DOG and": 0}
    monkeypatch.setattr("reward.check_claims", lambda *_: [[Claim(text, value)] for text, value in support.items()])
    captions = [caption(text, finished=not text.endswith("and")) for text in support]
    example = draw_questions(EXAMPLE, 0, 0, cannot_answer=True)
    vague, full, invented, false_and_cut_off = Reward(settings, Oracle(), object(), [])([example], [captions]).total[0]
    assert [vague, false_and_cut_off, invented, full] == pytest.approx([0, 2 / 3, 1.3, 1.8])


def test_a_judge_that_shares_the_frozen_tower_does_not_run_it_again(flags):
    trainer = trainer_from(flags(reward="supported", freeze_vision=True, kl_coef=0))
    calls = []
    tower(trainer.policy).register_forward_hook(lambda *_: calls.append(1))
    batch = trainer.batch(0)
    trainer.sampler.greedy(batch.prompts)
    after_sampling = len(calls)
    trainer.reward(batch.examples, [[caption("A red car.")]] * len(batch.examples))
    assert len(calls) == after_sampling > 0


def test_the_reward_setting_as_people_write_it(tmp_path):
    (file := tmp_path / "my rewards-v2.py").write_text("def mine(examples, captions): ...")
    assert parse_reward("mcq+.2*length-1e-1 * wrong") == {("mcq",): 1, ("length",): 0.2, ("wrong",): -0.1}
    assert parse_reward(f"mcq - wrong + 2*{file}:mine") == {("mcq",): 1, ("wrong",): -1, (f"{file}:mine",): 2}
    for spec in (f"-2*{file}:mine*mcq^2", f"- 2 * {file}:mine * mcq ** 2", f"-2*{file}:mine^1*mcq*mcq"):
        assert parse_reward(spec) == {(f"{file}:mine", "mcq", "mcq"): -2}
    assert parse_reward("mcq^2-0.5*wrong") == {("mcq", "mcq"): 1, ("wrong",): -0.5}
    assert parse_reward("none") == {}
    bad_products = "mcq*", "mcq*0.2", "mcq^0", "mcq^0.5", "mcq^", "mcq*(length)", "mcq*bcmr", "none^2", "mcq*mqc"
    for spec in ("", "mqc", "mcq +", "mcq length", "missing.py:f", f"{file}:absent", *bad_products):
        with pytest.raises(UserError, match="setting reward"):
            parse_reward(spec)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "ZeroDivisionError.*line 1"),
        ("[[0, float('nan')]]", "NaN.* image 1"),
        ("[0, 1]", "shape"),
        ("None", "failed"),
    ],
)
def test_a_failing_reward_stops_the_run(tmp_path, body, message):
    (file := tmp_path / "mine.py").write_text(f"def mine(examples, captions): return {body}")
    with pytest.raises(UserError, match=message):
        reward_for(f"{file}:mine")([EXAMPLE], [[caption("a"), caption("b")]])


def test_the_judge_gives_its_expected_score_and_sees_each_image_once(tiny, tmp_path):
    judge, encoded = load(tiny("qwen2_5_vl"), "judge"), []
    tower(judge).register_forward_hook(lambda *_: encoded.append(1))
    IMAGES[0].save(tmp_path / "a.png")
    example, texts = load_examples(str(tmp_path))[0][0], [*CAPTIONS, CAPTIONS[0]]
    ours = reward.judge_reward(judge, "{caption}: {rate} it", [example], [texts])
    assert len(encoded) == 1
    plain = load(tiny("qwen2_5_vl"), "judge", sampler="generate")
    for text, value in zip(texts, ours, strict=True):
        logits = plain.label_logits([plain.prompter.fork(IMAGES[0], [f"{text}: {{rate}} it"], "Score: ")], "12345")
        assert value == pytest.approx((logits[0].softmax(0) @ torch.arange(5.0)).item() / 4, abs=1e-5)


def random_references(images):
    rng, vocabulary = (
        random.Random(0),
        ["a", "the", "cat", "dog", "sits", "runs", "on", "in", "red", "big", "mat", "park"],
    )
    return [
        [" ".join(rng.choices(vocabulary, k=rng.randint(1, 12))) for _ in range(rng.randint(2, 6))]
        for _ in range(images)
    ]


def test_cider_equals_pycocoevalcap():
    from pycocoevalcap.cider.cider import Cider

    captions, references = zip(*((group[0], group[1:]) for group in random_references(60)))
    captions = ["", *captions[1:]]
    _, theirs = Cider().compute_score(dict(enumerate(references)), {i: [text] for i, text in enumerate(captions)})
    ours = cider.Cider(references, count_end=False)
    assert list(map(ours.score, captions, references)) == pytest.approx(theirs.tolist(), abs=1e-6)


def test_as_a_reward_cider_counts_the_end_as_a_word_unless_the_caption_was_cut_off():
    references = random_references(20)
    spelt = [[f"{text} fin" for text in group] for group in references]
    with_end = reward_for("cider", train=[Example("", "", (), tuple(group)) for group in references])
    plain = cider.Cider(spelt, count_end=False)
    for group, spelt_group in zip(references, spelt):
        captions = [[caption(group[0]), caption(group[0], finished=False)]]
        [scores] = with_end([Example("1", "", (), tuple(group))], captions).total.tolist()
        assert scores == pytest.approx([plain.score(spelt_group[0], spelt_group), plain.score(group[0], spelt_group)])


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_bcmr_is_the_papers_sum():
    example = Example("1", "", (), ("a cat sits on the red mat",))
    scores = reward_for("bcmr", train=[example, Example("2", "", (), ("a dog",))])(
        [example], [[caption("A cat sits on the red mat."), caption("")]]
    )
    assert scores.total[0].tolist() == pytest.approx([0.5 + 0.5 + 1 + 1 + 10 + 5 + 2, 0], abs=1e-4)


def test_meteor_says_that_it_needs_java(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="needs Java"):
        text_metrics.coco_scorer.__wrapped__("meteor")


def test_the_rules_for_open_answers_and_endings():
    relaxed, anls = text_metrics.relaxed_accuracy, text_metrics.anls
    assert [relaxed(given, ["100"]) for given in ("104.9", "106", "1", "10000%", "hundred")] == [1, 0, 0, 1, 0]
    assert [relaxed("0.0", ["0"]), relaxed("0", ["0"]), relaxed(" Yes", ["no", "yes"]), relaxed("nan", ["NaN"])] == [
        0,
        1,
        1,
        1,
    ]
    assert [anls("Kitten", ["sitten", "x"]), anls("ab", ["ax"]), anls("abc", ["axx"])] == pytest.approx([5 / 6, 0.5, 0])
    assert [text_metrics.has_bad_ending(text) for text in ("a man with a.", "a man", "")] == [True, False, False]
    assert [text_metrics.repetition("a b c d a b c d"), text_metrics.repetition("a b")] == pytest.approx([1 / 5, 0])
