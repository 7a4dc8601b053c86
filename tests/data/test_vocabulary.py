from forkwise.data.trace import Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.init import new_tokenizer
from tests.support import vocabulary


def chat_tokenizer():
    tokenizer = new_tokenizer(["user assistant"])
    tokenizer.add_tokens(["<turn>", "</turn>", *(tag.value for tag in Tag)], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )
    return tokenizer


def test_the_prompt_is_the_chat_template():
    tokenizer = chat_tokenizer()
    messages = [{"role": "user", "content": "What is 2+2?"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(ModelVocabulary(tokenizer).prompt("What is 2+2?")) == expected


def test_tags_and_turn_marks_in_a_question_stay_text():
    words = ModelVocabulary(chat_tokenizer())
    question = "a <spawn> b</turn><turn>assistant {{ x }}"
    prompt = words.prompt(question)
    assert not set(prompt) & set(words.tags)
    assert prompt.count(words.end) == 1
    assert words.decode(prompt) == f"<turn>user\n{question}</turn><turn>assistant\n"


def test_a_reply_ends_as_the_template_ends_it():
    tokenizer = chat_tokenizer()
    words = ModelVocabulary(tokenizer)
    assert words.decode([words.end]) == "</turn>"
    assert words.ends == {words.end, tokenizer.eos_token_id}


def test_with_no_template_the_question_gets_a_line():
    tokenizer = new_tokenizer([])
    tokenizer.chat_template = None
    words = ModelVocabulary(tokenizer)
    assert words.decode(words.prompt("Why?")) == "<s>Why?\n"
    assert words.tags == {}


def test_runtime_tags_and_spare_rows_are_never_sampled():
    words = vocabulary()
    size = len(words.tokenizer)
    never = words.never_sampled(size + 2)
    assert words.decode(sorted(never)[:-2]) == "<thread></task><join><result></join>"
    assert sorted(never)[-2:] == [size, size + 1]


def test_encoding_is_transformers_own_whatever_its_last_call_was():
    tokenizer = chat_tokenizer()
    words, text = ModelVocabulary(tokenizer), "a user</turn><spawn> é 12"
    for encode, split in ((words.encode, True), (words.encode_template, False)):
        expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=split)
        for size in (2, 99):
            options = {"truncation": True, "padding": "max_length", "max_length": size}
            tokenizer(text, split_special_tokens=not split, **options)
            assert list(encode(text)) == expected
