"""A tiny model with a chat template, and its answers according to transformers."""

import json

import transformers
from tokenizers import processors

from . import reference
from .models import byte_tokenizer, edited_copy

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"
    "{% if enable_thinking is false %}(no thoughts){% endif %}{{ mood }}"
)


def save_chatty(source, folder):
    """It says only printable ASCII, so that its answers tokenize to the ids that it made."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])

    def silence(weights):
        weights["lm_head.weight"][94:] = 0

    edited_copy(source, folder, tensors=silence)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(chat_template=TEMPLATE, bos_token="<s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def answer(folder, messages, count, **variables):
    """The prompt's ids and the answer's text."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    ids = prompt["input_ids"]
    return ids, tokenizer.decode(reference.greedy(folder, ids, count))


def turns(*texts):
    return [
        dict(role="assistant" if index % 2 else "user", content=text)
        for index, text in enumerate(texts)
    ]
