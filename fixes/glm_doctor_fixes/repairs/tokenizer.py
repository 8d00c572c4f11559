"""Repairs to a model's tokenizer."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..editing.source import Edit, Source, calls, constant, defaults, last_name, mentions, methods, nodes, parameters
from ..folder import Folder
from ..recognition import Class
from ..repair import Defect, call, defect, repair_list

REPAIRS, repair = repair_list()
READ_BY_BASE_CONSTRUCTOR = ("get_vocab", "vocab_size", "_convert_token_to_id", "_convert_id_to_token")
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "sep_token", "cls_token")


@repair(
    "vocabulary-first",
    "build the vocabulary before the base constructor reads it",
    "在基类构造函数读取词表之前先建好词表",
)
def vocabulary_first(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        source, constructor, base_call = tokenizer.source, tokenizer.method("__init__"), _base_call(tokenizer)
        if constructor is None or base_call is None:
            continue
        needed = _vocabulary_attributes(tokenizer)
        moved: list[ast.stmt] = []
        position = constructor.body.index(base_call)
        if needed & {name for statement in constructor.body[:position] for name in _writes(statement)}:
            continue
        for statement in reversed(constructor.body[position + 1 :]):
            if needed & _writes(statement):
                needed |= _reads(statement)
                moved.insert(0, statement)
        if moved:
            spans = [source.line_span(statement) for statement in moved]
            start = source.line_span(base_call)[0]
            text = "".join(source.between(*span).rstrip("\r\n") + "\n" for span in spans)
            edits = [Edit(start, start, text), *(Edit(*span, "") for span in spans)]
            if not all(map(source.has_own_lines, [base_call, *moved])):
                edits = []
            yield defect("tokenizer-init-order", source, base_call, *edits)


@repair("open-any-path", "load the vocabulary from a path with Chinese in it", "让词表能从含中文的路径加载")
def open_any_path(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        for source in folder.with_imported(tokenizer.source):
            if load := _load_by_path(source):
                yield defect("sentencepiece-path-not-ascii", source, load, call("tokenizer.open_any_path"))


@repair("accept-padding-side", "let _pad take padding_side", "让 _pad 接受 padding_side 参数")
def accept_padding_side(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        pad = tokenizer.method("_pad")
        if pad and "padding_side" not in parameters(pad) and not pad.args.kwarg:
            wire = call("tokenizer.accept_padding_side", tokenizer.name)
            yield defect("tokenizer-pad-padding-side-kwarg", tokenizer.source, pad, wire)


@repair(
    "reload-tokenizer",
    "let special tokens be assigned, and a saved tokenizer load again",
    "让特殊 token 可以被赋值，并让保存后的分词器能够再次加载",
)
def reload_tokenizer(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        source = tokenizer.source
        if fixed := _fixed_tokens(tokenizer):
            wire = call("tokenizer.allow_assignment", tokenizer.name, *map(repr, sorted(fixed)))
            yield defect("tokenizer-special-token-no-setter", source, next(iter(fixed.values())), wire)
        constructor, base_call = tokenizer.method("__init__"), _base_call(tokenizer)
        if constructor and base_call and isinstance(base_call.value, ast.Call):
            passed = [argument.arg for argument in base_call.value.keywords]
            repeated = [name for name in passed if name and name not in parameters(constructor)]
            if repeated and None in passed and not calls(constructor, "pop"):
                wire = call("tokenizer.ignore_saved_settings", tokenizer.name, *map(repr, repeated))
                yield defect("tokenizer-setting-passed-twice", source, base_call, wire)


@repair("list-every-id", "give each id its own entry in get_vocab", "让 get_vocab 为每个 id 保留独立条目")
def list_every_id(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        source = tokenizer.source
        blanks = [
            node
            for function in nodes(source.tree, ast.FunctionDef)
            if function.name == "convert_id_to_token" and mentions(function, "index_special_tokens")
            for node in nodes(function, ast.Return)
            if constant(node.value) == ""
        ]
        if blanks and mentions(tokenizer.node, "tokenizer"):
            wire = call("tokenizer.list_every_id", tokenizer.name)
            yield defect("added-token-reuses-id", source, blanks[0], wire)


@repair("decode-padding-rows", "decode ids that have no piece as nothing", "把没有对应词条的 id 解码为空")
def decode_padding_rows(folder: Folder) -> Iterator[Defect]:
    """The output layer has more rows than the vocabulary, and sampling can pick one. Later revisions allow for it."""
    for tokenizer in folder.tokenizers:
        convert = tokenizer.method("_convert_id_to_token")
        steps = (
            node for node in nodes(tokenizer.source.tree, ast.FunctionDef) if node.name.endswith("convert_id_to_token")
        )
        tests = (op for step in steps for node in nodes(step, ast.Compare) for op in node.ops)
        is_guarded = any(isinstance(op, (ast.Gt, ast.GtE)) for op in tests)
        if convert and tokenizer.family_with("rows_without_pieces") and not is_guarded:
            wire = call("tokenizer.decode_padding_rows", tokenizer.name)
            yield defect("decode-id-out-of-range", tokenizer.source, convert, wire)


@repair(
    "tokenizer-on-transformers-5",
    "encode and decode as transformers 4 did",
    "让编码和解码与 transformers 4 一致",
)
def tokenizer_on_transformers_5(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        source, name = tokenizer.source, tokenizer.name
        family = tokenizer.family_with("chat_encodes_batches")
        builder = tokenizer.method(family.prompt.builder) if family else None
        if caller := mentions(tokenizer.node, "batch_encode_plus") or builder:
            wire = call("tokenizer.supply_batch_encode_plus", name)
            yield defect("tokenizer-batch-encode-missing", source, caller, wire)
        if place := mentions(tokenizer.method("convert_tokens_to_string"), "bytes"):
            wire = call("tokenizer.keep_special_tokens_in_text", name)
            yield defect("tokenizer-output-drift", source, place, wire, form="joins-bytes")
        appends = nodes(tokenizer.method("build_inputs_with_special_tokens"), ast.AugAssign)
        if appends and last_name(appends[0].target).startswith("token_ids"):
            wire = call("tokenizer.encode_from_copies", name)
            yield defect("tokenizer-output-drift", source, appends[0], wire, form="changes-its-input")
        names_inputs = mentions(tokenizer.node, "model_input_names") or tokenizer.families
        if tokenizer.inherits("PreTrainedTokenizer") and not names_inputs:
            wire = call("tokenizer.keep_token_types", name)
            yield defect("tokenizer-output-drift", source, tokenizer.node, wire, form="default-inputs")


@repair("end-pairs-of-texts", "end a pair of texts with the end token", "用结束 token 结束一对文本")
def end_pairs_of_texts(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        for use in calls(tokenizer.method("build_inputs_with_special_tokens"), "convert_tokens_to_ids"):
            if [*map(constant, use.args)] == ["<eos>"] and tokenizer.family_with("tokens_only_in_settings"):
                edit = tokenizer.source.replace(use, "self.eos_token_id")
                yield defect("tokenizer-pair-fails", tokenizer.source, use, edit)


@repair("split-at-special-tokens", "find a special token that touches a word", "识别紧贴在文字旁的特殊 token")
def split_at_special_tokens(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        # By the code, because the mark may stand in either of two settings files.
        place = mentions(tokenizer.method("__init__"), "AddedToken")
        if place and tokenizer.family_with("single_word_tokens"):
            wire = call("tokenizer.split_inside_words", tokenizer.name)
            yield defect("special-token-read-as-text", tokenizer.source, place, wire)


@repair(
    "keep-own-markers-private",
    "keep the model's own markers out of the special tokens",
    "不把模型自有的标记当作特殊 token",
)
def keep_own_markers_private(folder: Folder) -> Iterator[Defect]:
    """transformers 5 makes a special token of any `*_token` argument, and then splits text at it."""
    for tokenizer in folder.tokenizers:
        source, constructor, base_call = tokenizer.source, tokenizer.method("__init__"), _base_call(tokenizer)
        arguments = base_call.value.keywords if base_call and isinstance(base_call.value, ast.Call) else []
        markers = sorted(filter(_is_own_marker, parameters(constructor))) if constructor else []
        if constructor and markers and {f"self.{name}" for name in markers} <= _writes(constructor):
            pairs = zip(arguments, arguments[1:])
            removals = [
                Edit(source.span(this)[0], source.span(then)[0], "") for this, then in pairs if this.arg in markers
            ]
            wire = call("tokenizer.take_markers_back", tokenizer.name, *map(repr, markers))
            yield defect("tokenizer-output-drift", source, constructor, wire, *removals, form="own-markers")


@repair("save-tokenizer-whole", "save every setting that the tokenizer was built with", "保存构建分词器时的全部设置")
def save_tokenizer_whole(folder: Folder) -> Iterator[Defect]:
    for tokenizer in folder.tokenizers:
        source, constructor, base_call = tokenizer.source, tokenizer.method("__init__"), _base_call(tokenizer)
        if not (constructor and base_call):
            continue
        passed_on = {argument.arg for argument in nodes(base_call, ast.keyword)}
        settings = defaults(constructor).items()
        own = sorted(name for name, default in settings if _is_own_setting(constructor, name, constant(default)))
        if lost := [name for name in own if name not in passed_on or name in ("add_bos_token", "add_eos_token")]:
            wire = call("tokenizer.save_own_settings", tokenizer.name, *map(repr, lost))
            form = "setting-passed-on" if passed_on.issuperset(lost) else "setting-not-passed-on"
            yield defect("tokenizer-output-drift", source, base_call, wire, form=form)
        saver = tokenizer.method("save_vocabulary")
        if (
            saver
            and "self.vocab_file" in _reads(saver) - _writes(tokenizer.node)
            and "vocab_file" in parameters(constructor)
        ):
            yield defect("tokenizer-cannot-save", source, saver, call("tokenizer.remember_vocab_file", tokenizer.name))


@repair(
    "tokenizer-on-old-transformers",
    "supply special tokens and the chat template on old transformers",
    "在旧版 transformers 上补齐特殊 token 和对话模板",
)
def tokenizer_on_old_transformers(folder: Folder) -> Iterator[Defect]:
    id = "remote-code-needs-newer-transformers"
    for tokenizer in folder.tokenizers:
        family = tokenizer.family_with("tokens_only_in_settings")
        if not family or not tokenizer.has_marks:
            continue
        marks = (mentions(tokenizer.node, mark) for mark in family.tokenizer_marks)
        place = next(filter(None, marks), tokenizer.node)
        wire = call("backports.read_added_tokens", tokenizer.name)
        yield defect(id, tokenizer.source, place, wire, form="relies-on-saved-tokens")
        if not tokenizer.method("apply_chat_template"):
            wire = call("backports.supply_chat_template", tokenizer.name)
            yield defect(id, tokenizer.source, place, wire, form="relies-on-chat-template")


def _load_by_path(source: Source) -> ast.Call | None:
    """The first call that gives sentencepiece a file's name, and not its bytes."""
    constructions = calls(source.tree, "SentencePieceProcessor")
    stores = (node for node in nodes(source.tree, ast.Assign) if node.value in constructions)
    processors = {last_name(target) for store in stores for target in store.targets} | {"SentencePieceProcessor"}
    loads = [
        use
        for use in calls(source.tree, "Load", "load", "LoadFromFile", "load_from_file")
        if isinstance(use.func, ast.Attribute) and last_name(use.func.value) in processors
    ]
    for use in (*constructions, *loads):
        if use.args or any(argument.arg in ("model_file", "filename") for argument in use.keywords):
            return use
    return None


def _fixed_tokens(tokenizer: Class) -> dict[str, ast.FunctionDef]:
    """The special tokens that are properties with no setter, or, as in later ChatGLM3, one that drops the value."""
    getters: dict[str, ast.FunctionDef] = {}
    settable = set()
    for function in methods(tokenizer.node):
        name, marks = function.name.removesuffix("_id"), [last_name(mark) for mark in function.decorator_list]
        if name in SPECIAL_TOKENS and "property" in marks:
            getters.setdefault(name, function)
        elif "setter" in marks and (nodes(function, ast.Assign) or calls(function, "setattr", "fset")):
            settable.add(name)
    return {name: getter for name, getter in getters.items() if name not in settable}


def _is_own_setting(constructor: ast.FunctionDef, name: str, default: object) -> bool:
    """A default of None may also stand for a file or a token, which the library saves in its own way."""
    if default is None and not name.endswith(("_file", "_path", "_token", "_tokens")):
        return any(ast.unparse(node) == f"self.{name} = {name}" for node in constructor.body)
    return isinstance(default, int) or _is_own_marker(name)


def _is_own_marker(name: str) -> bool:
    return name.endswith("_token") and name not in SPECIAL_TOKENS and not name.startswith("add_")


def _base_call(tokenizer: Class) -> ast.Expr | None:
    constructor = tokenizer.method("__init__")
    statements = (node for node in constructor.body if isinstance(node, ast.Expr)) if constructor else ()
    return next(
        (node for node in statements if isinstance(node.value, ast.Call) and last_name(node.value) == "__init__"), None
    )


def _vocabulary_attributes(tokenizer: Class) -> set[str]:
    """What the methods that the base constructor calls read from `self`, directly or through other methods."""
    names = {f"self.{name}" for name in READ_BY_BASE_CONSTRUCTOR}
    while True:
        read = {
            name
            for function in methods(tokenizer.node)
            if f"self.{function.name}" in names
            for name in _reads(function)
        }
        attributes = {name for name in read if name.startswith("self.")}
        if attributes <= names:
            return names
        names |= attributes


def _variable(node: ast.expr) -> str | None:
    """`name` or `self.name`, if that is what `node` is."""
    if isinstance(node, ast.Name):
        return None if node.id == "self" else node.id
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return ast.unparse(node) if is_own else None


def _reads(root: ast.AST) -> set[str]:
    return {name for node in nodes(root, ast.expr) if (name := _variable(node))}


def _writes(root: ast.AST) -> set[str]:
    """The variables that `root` assigns, or changes as `self.sp_model.Load(...)` and `ranks[token] = ...` do."""
    targets = [node for node in nodes(root, ast.expr) if isinstance(getattr(node, "ctx", None), ast.Store)]
    targets += [
        node.value.func
        for node in nodes(root, ast.Expr)
        if isinstance(node.value, ast.Call) and not _variable(node.value.func)
    ]
    targets += [node.value for node in targets if isinstance(node, (ast.Attribute, ast.Subscript))]
    return {name for node in targets if (name := _variable(node))}
