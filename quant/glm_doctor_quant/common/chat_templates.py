"""Templates that give the same ids as each model's own `chat`."""

# ChatGLM2's and 3's own `chat` reads a marker in a message as plain text, and a fast tokenizer would take it for the
# token. So the templates put this character into it, which the tokenizer drops only after it has looked for markers.
BREAK = "\ufdd0"  # Unicode keeps it for a program's own use
AS_TEXT = "".join(
    f" | replace('{start}', '{start[0]}{BREAK}{start[1:]}')" for start in ("<|", "<sop>", "</s>", "<unk>", "[gMASK]")
)

CHATGLM2 = (
    "[gMASK]<sop>{% set count = namespace(rounds=0) %}"
    "{% for message in messages %}"
    "{% set content = (message['content'] or '')" + AS_TEXT + " %}"
    "{% if message['role'] == 'user' %}"
    "{% set count.rounds = count.rounds + 1 %}"
    "{{ '[Round ' ~ count.rounds ~ ']\\n\\n问：' ~ content ~ '\\n\\n' }}"
    "{% elif message['role'] == 'assistant' %}{{ '答：' ~ content ~ '\\n\\n' }}"
    "{% else %}{{ content ~ '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}答：{% endif %}"
)
# The original encodes a message's content by itself, which gives it the leading blank that is spelt out here.
CHATGLM3 = (
    "[gMASK]<sop>{% for message in messages %}"
    "{% set content = message['content'] %}"
    "{% if message['role'] == 'system' and 'tools' in message %}"
    "{% set content = content ~ '\\n' ~ (message['tools'] | tojson(indent=4)) %}"
    "{% endif %}"
    "{% set content = (content or '')" + AS_TEXT + " %}"
    "{{ '<|' ~ message['role'] ~ '|>' ~ (message['metadata'] or '') ~ '\\n' ~ (' ' ~ content if content else '') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
GLM4 = (
    "[gMASK]<sop>{% for message in messages %}"
    "{{ '<|' ~ message['role'] ~ '|>' ~ (message['metadata'] or '') ~ '\\n' ~ message['content'] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Baichuan's. Its generation settings have the ids of the two markers, which take the place of these words.
USER, ASSISTANT = "USER", "ASSISTANT"
TWO_MARKERS = (
    "{% for message in messages %}"
    "{% if message['role'] == 'user' %}USER{% elif message['role'] != 'system' %}ASSISTANT{% endif %}"
    "{{ message['content'] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT{% endif %}"
)
