"""The ways in which people word each symptom, in English and Chinese. They are searched for in lower case."""

from __future__ import annotations

GAP = r"[^。！？?;；]{0,40}?"  # within one sentence
NEAR = r"[^。！？?;；,，]{0,12}?"  # within one phrase of Chinese
WORDS = r"(?: [\w'-]+){0,4}? "
NOT = r"(?:\bnot|n't|\bnever|\bcannot|\bfails? to|\bfailed to|\bunable to|\bno longer|\b(?:does|do|wo|ca|did|is)nt)"
LOSS = r"(?:loss(?:es)?\b|损失|grad[_ ]?norm|\bgradients?\b|梯度)"
OUTPUT = r"\b(?:outputs?|respon[sd]\w*|repl(?:y|ies|ied)|answer\w*|generat\w+|predict\w+|prints?|returns?|produc\w+|results?|completions?|says)\b"
SAYS = "(?:输出|回答|回复|生成|返回|推理|预测|答案|结果|响应|应答)"
TUNED = r"(?:fine[- ]?tun\w+|\bp-?tuning|\btun(?:ed|ing)|\btrain\w*|\bq?lora\b|\badapter|\bsft\b|\bdpo\b|微调|训练|训完|适配器)"
CHANGED = r"(?:\bmerg\w+|\bfused model|\bquanti[sz]\w+|\bexport\w*|\bconver(?:t\w*|sion)|\b(?:gguf|awq|gptq|int[48]|[48][- ]?bit|fp8|vllm|sglang|ollama)\b|合并|融合|量化|导出|转换|转成|转为)"
GGUF = r"(?:\bgguf\b|\bollama\b|\bllama[.-](?:cpp|server|cli)\b|\blm ?studio\b)"
ENGINE = rf"(?:{GGUF}|\b(?:vllm|sglang|lmdeploy|xinference|mlx)\b)"
WORSE = r"(?:\bworse|\bdegrad\w+|\bdumb\w*|\bstupid|\bruin\w+|\bdestroy\w+|废了|崩坏|越差|变得?.{0,2}[差傻笨蠢]|更差|[很太较]差|不如|退化|降智|智障|(?:效果|能力|性能|精度|准确率|质量).{0,6}(?:下降|降低|下滑|丢失|丧失|消失|没了|差|不好|不佳)|掉点|\b(?:accuracy|quality|performance|scores?)(?: \w+){0,2} (?:drop|f[ae]ll|decreas|declin|loss|poor|bad))"
DIFFERENT = r"(?:\bdiffer\w*|\binconsisten\w+|\bmismatch|(?:not|n't) (?:the same|match)|不一[致样]|不同|不相同|差[异别距]|对不[上齐]|相差)"
NO_EFFECT = (
    rf"(?:\b(?:no|little|zero|hardly any) (?:\w+ )?(?:effect|change|difference|improvement|impact)|\b(?:chang|learn|do|did)\w* nothing|\bnothing (?:has )?chang"
    rf"|{NOT} (?:seem to |to )?(?:work(?:ing)?\W*$|have any effect|take effect|tak\w+ effect|chang|learn|improv|(?:being )?appl|mak\w+ any diff)|\bunchanged|\bineffective"
    rf"|\b(?:same|identical|(?:just|exactly|behaves|acts) like|output of)\b{GAP}\b(?:base|original|before|without|pretrained|old)\b|\bstill (?:says|thinks|answers|claims)|\bignor\w+ (?:my|the) (?:\w+ )?data|\bbefore and after\b{GAP}\b(?:same|identical)"
    r"|(?:没有?|无|毫无|看不[到出])(?:任何|什么|啥|明显|一点|太大)?的?(?:效果|变化|区别|改变|作用|提升|差别|差异)|(?:没有?|不|未)(?:生效|起作用|起效)|无效(?!的)|失效|跟没|和没|没有?用(?![到过a-z])|老样子|[答记]不[对住上出]"
    rf"|没有?学[到会]|学不[到会进]|(?:原|基座|基础|之前|微调前|训练前|前后|不加|base){NEAR}(?<!不)(?:一样|相同|一致)|(?:还是|仍然?是|依[然旧]是?){NEAR}(?:原来|原始|原模型|之前|以前)|还是?(?:说|回答)(?:自己|它|他)是)"
)


def _near(first: str, second: str) -> str:
    """The two in one sentence, in either order."""
    return rf"{first}{GAP}{GAP}{second}|{second}{GAP}{first}"


# By the keys of SYMPTOMS. Of two that one line shows, the earlier is answered first.
WORDINGS = {
    "differs": (
        rf"{CHANGED}{GAP}{GAP}(?:{WORSE}|(?<!no ){DIFFERENT}{GAP}(?:{OUTPUT}|{SAYS}|original|adapter|lora|base|before|transformers|hf)|(?:{OUTPUT}|{SAYS}|效果|表现|behav\w+|model){GAP}(?<!no ){DIFFERENT})",
        rf"{OUTPUT} of {CHANGED}{GAP}{DIFFERENT}|(?:{WORSE}|{OUTPUT}{GAP}{DIFFERENT}|{DIFFERENT}{GAP}{OUTPUT}){GAP}\b(?:after|with|in|on|between|from) {GAP}{CHANGED}",
        rf"(?:\bmerg\w+|\bexport\w*|合并|导出){GAP}(?:{NO_EFFECT}|\blos(?:t|es)\b{GAP}{TUNED})|{CHANGED}{GAP}答非所问",
    ),
    "bad_loss": (
        rf"{LOSS}{GAP}(?:\b(?:nan|inf|infinite|infinity|zero(?![- ]?\d))\b|\b(?:explod|diverg|blows? up|blew up|spik)|爆炸|暴[涨增]|[跑起]飞|飞了|发散|负数|negative|[为是变成归]零)",
        rf"{LOSS}{GAP}(?:\b(?:is|are|was|at|to|always|stays?|remains?|becomes?|became|of|equals?|shows?)|[=:：为是成到变]了?|一直|始终) ?0(?:\.0+)?(?![\d%]|\.\d)",
        r"\b(?:nan|zero|inf|exploding) (?:\w+ )?(?:loss|grad)|\bloss 0(?:\.0+)?$|出现 ?nan\b|训练.{0,8}(?:发散|\bnan\b)|\btraining diverge|\bnans? (?:during|in|while|when) training",
    ),
    "flat_loss": (
        rf"{LOSS}{GAP}(?:{NOT}{WORDS}(?:decreas|drop|go(?:ing|es)? down|fall|chang|converg|improv|mov|reduc|declin)|\b(?:flat|straight line|(?:too|very) high|plateau|stuck|constant|unchanged|oscillat|fluctuat|stagna|hover)|\b(?:barely|hardly) |\b(?:stays?|remains?) (?:at|around|the same|high)|\b(?:keeps?|is) (?:increas|ris|going up)|\b(?:goes up|increases|rises))",
        rf"{LOSS}{GAP}(?:不(?:怎么|再|会|见)?(?:下降|降|变|动|收敛)|[降下]不(?:下去|下来|去|来|了)|没有?(?:怎么|明显)?(?:下降|降|变)|无法下降|[震振]荡|波动|居高不下|(?:下降|降|收敛)得?.{{0,2}}慢|上升|升高|越来越[大高]|卡在|(?:维持|保持|停留|一直)在|[很太][高大]|左右|直线)",
        rf"(?:不|无法|难以)收敛|{NOT} converg|\b(?:flat|constant) loss",
    ),
    "garbage": (
        r"\b(?:garbage(?! collect)|gibberish|garbled|nonsens\w+|mojibake|incoherent|word salad|random (?:tokens|characters|symbols|words|stuff)|unreadable|exclamation (?:mark|point))",
        rf"{OUTPUT}{GAP}(?:\b(?:random|weird|strange|meaningless|junk) (?:\w+ )?(?:char|token|symbol|word|text|string)|\bjunk\b|<unk>|\bnan\b|question marks|\bmakes? no sense)",
        rf"(?:{OUTPUT}|{SAYS}|\bonly|\ball|全是|都是|glm[\w.-]*[:：])[^.。]{{0,20}}?(?<![a-z])(?:[!！] ?){{3}}(?![a-z])|g{{6}}|\w !{{12,}}$|{SAYS}(?:全|都)是 ?[^\u4e00-\u9fff]{{1,6}}$",
        r"乱码|感叹号|叹号|胡言乱语|胡说八道|语无伦次|乱七八糟|乱[说答回]|胡乱|不知所云|看不懂的|全是问号|火星文",
        rf"{SAYS}{NEAR}(?:[混错很]乱|[!！]$|无意义|没有意义|奇怪|问号|unk\b|\bnan\b|一堆符号|不正常|异常(?!报错))",
    ),
    "empty": (
        rf"\b(?:empty|blank|no) (?:outputs?(?! dir)|respons|repl|answers?|generat|predict|completion)|{OUTPUT}{WORDS}(?:empty|blank|nothing|only (?:spaces|newlines|whitespace))\b|{NOT} (?:output|generate|say|answer|return|print)\w* anything",
        r"\b(?:respons\w+|output|content) is (?:\"\"|''|null|none)|\b(?:stops|ends) (?:immediately|at once|right away)|不说话",
        rf"{SAYS}{NEAR}(?:[为是]空|空白|空字符|空的|空值|全是(?:空格|换行))|{SAYS}空|空(?:回复|回答|输出)|(?:没有?|无|不)(?:任何)?(?:输出|回复|回答|生成|结果)|什么[都也]不(?:输出|说|回)",
    ),
    "talks_to_itself": (
        rf"\b(?:talk|chat|speak|convers)\w* (?:to|with) (?:it|him)self|\b(?:answer|ask)\w*{WORDS}(?:its own|itself)|\bself[- ](?:talk|dialog|conversation|question)|\b(?:both sides of|continu\w+|keeps) the (?:conversation|dialog)",
        rf"\b(?:generat|writ|mak\w+ up|invent|hallucinat|play)\w*{WORDS}(?:user|human)(?:'s)? (?:turn|message|question|part|role)|(?:{OUTPUT}|{SAYS}){GAP}<\|(?:user|assistant|im_start)\|>",
        r"自问自答|自言自语|自说自话|自己[和跟与]自己|自己.{0,3}(?:提问|问问题|问自己|编.{0,4}问题|生成.{0,4}问题)|自我对话|(?:替|扮演|模拟)用户",
    ),
    "never_stops": (
        rf"{NOT} (?:\w+ )?(?:stop|shut up|terminat|end(?:s|ing)?\b|finish\w* (?:generat|answer|its))|\b(?:endless|infinite|non-?stop|never[- ]ending)\w* (?:generat|output|text|respons|think)|\b(?:keeps?|continues) (?:on )?(?:generating|going|talking|writing|outputting|thinking)|\bgoes on and on|{NOT} know when to stop|\beos(?: token)? is (?:never|not) |\brambl",
        rf"(?:{OUTPUT}|\bthinks?|\bgoes on){GAP}(?:forever|endlessly|indefinitely|without stopping|(?:until|to|hits|reaches) (?:it \w+ )?(?:the )?max)|(?:\bno|\bignor\w+|{NOT} (?:generate|emit|output|produce|predict)s?) (?:an? |the )?(?:eos|end|stop)\b",
        rf"停不(?:下|了|住)|不会停|没完没了|还(?:会|在)?继续(?:生成|输出)|(?:无法|不能|不会|没法|不)(?:正常|自动|正确)?(?:停止|终止|结束|停下)|不停[地的]?(?:输出|生成|说|回答)|(?:一直|无限|不断|持续)(?:在|地)?(?:输出|生成|说|思考)(?![为是空])|{SAYS}{NEAR}(?:不停|无[中终]止|直到{NEAR}(?:最大|max))|(?:没有|不输出|不生成) ?(?:结束符|终止符|停止符|eos)",
    ),
    "repeats": (
        rf"\b(?:repeat(?:s|ing)?\b|repetiti(?:ve|ons?)\b(?![ _]penalty))|\b(?:repeated|duplicated?) (?:output|text|word|sentence|token|phrase|answer|respons|content)|\bover and over|\bagain and again|(?:{OUTPUT}|\bmodel){GAP}\b(?:loop(?:s|ing)|in an? (?:\w+ )?loop)\b",
        rf"复读|车轱辘|[说出](?:很多|好几|好多)[遍次]|(?:一直|不断|不停|总是|老是|无限|大量|反复|疯狂|出现|很多)[地的在会]?重复|(?:重复|循环|反复)的?(?:{SAYS}|同|一句|内容|说|问题|输入)|{SAYS}{NEAR}(?:重复|循环)",
    ),
    "no_effect": (
        _near(TUNED, NO_EFFECT),
        rf"^{NO_EFFECT}\W*$",
        rf"\bunder-?fit|{NOT} (?:even )?(?:fit|learn|memori[sz]e) (?:the|my|its) (?:\w+ )?(?:data|task|set)\b|(?:欠|没有?|未|无法|不能|难以)拟合|拟合不[了上]",
        r"\bmodel (?:learn\w+ nothing|(?:did|does|is)(?: not|n't) learn)",
    ),
    "worse": (
        _near(rf"(?:{TUNED}|\bmodel|模型|{OUTPUT}|{SAYS})", WORSE),
        rf"^(?:it |效果)?(?:got |gets |is )?{WORSE}了?\W*$|\bcatastrophic|\b(?:model|it|lora)\b{GAP}\bforg[eo]t|\bforg[eo]t\w* (?:everything|how to|what it|general|its)|\blos(?:t|es|ing){WORDS}(?:abilit|capabilit|knowledge)|\boverfit",
        rf"遗忘|过拟合|答非所问|(?:忘记|忘了|丧失|失去|丢失){NEAR}(?:能力|知识)|{TUNED}{GAP}(?:不会|无法|不能)(?:正常)?(?:对话|聊天|回答|说话)|只会回答|(?:问什么|任何问题|所有问题){NEAR}都{NEAR}(?:{SAYS}|一样)",
    ),
    "memory": (
        rf"\bout of (?:\w+ )?(?:memory|v?ram)\b|\boom(?:s|ed)?\b|\b(?:not enough|insufficient|too much) (?:\w+ )?(?:memory|v?ram)\b|\b(?:memory|v?ram)\b{WORDS}(?:not enough|full|leak|grow|increas|too high|explod|runs out)|\bmemory (?:leak|issue|problem)|\b(?:gets?|got|is|was) killed|{NOT} fit (?:in|on|into)\b",
        rf"[显内]存{NEAR}(?:不足|不够|跑不|放不下|装不下|溢出|爆|炸|占满|满了|耗尽|泄[漏露]|增[长加]|上涨|暴涨|[太过很][高大])|[爆炸超]了?[显内]存",
    ),
    "hangs": (
        rf"\b(?:hangs?|hanging|hung|freezes|froze|deadlock\w*|stall(?:s|ed)|unresponsive|stuck(?! in an? (?:\w+ )?loop)|no progress)\b(?! (?:the|all) )|{NOT} (?:respond|progress)ing|\bnothing happens|\bnever (?:starts|finishes|returns)",
        r"卡住|卡死|卡在|卡着|卡了|假死|死锁|挂起|hang ?住|(?:没有?|无)(?:任何)?(?:反应|响应)|不动了|一直不动|进度条?不[动走]|不往下|一直(?:在)?等待|没有?进[度展]",
    ),
    "slow": (
        r"\bslow(?:ly|er|ness|down)?\b(?! tokenizer| version| path)|\btakes? (?:forever|ages|too long|(?:a )?very long|\w+ (?:minutes|hours) (?:to|per|for))|\b(?:low|poor) (?:throughput|gpu util)|\blatency\b[\w ]{0,12}high|\bhigh latency|\bonly [\d.]+ tokens?\b",
        r"(?:很|太|非常|特别|巨|超|好|极|较|变|缓|过|么|越|速度|推理|训练|生成|加载|响应)慢|慢[得了]|(?:要|等)[好了]?(?:几|十几|\d+ ?)(?:分钟|小时)|半天才|往外蹦|(?:耗时|时间)(?:很|太|过)[长久]|(?:gpu|显卡) ?(?:利用|使用)率.{0,4}(?:低|为 ?0)",
    ),
    "not_served": (
        _near(
            ENGINE,
            rf"(?:{NOT} (?:be )?(?:run|load|start|serve|deploy|launch)(?:e?d|ing)?\b(?! (?:on|in) (?:the |my )?gpu)"
            r"|(?:无法|不能|没法)(?:正常)?(?:运行|加载|启动|部署)|(?:运行|加载|启动|部署|跑)(?:失败|不了|不起来))",
        ),
    ),
}

# By the keys of IN_SETUP. The user's sentences must hold each of the words.
SETUPS = {
    "gguf": (GGUF,),
    "quantized_on_cpu": (r"\bint[48]\b|quantiz|量化", r"\b(?:cpu|arm|aarch64|raspberry)\b|树莓派|鲲鹏"),
}

# Where no wording fits, a complaint still gets the answer of what it is about: the first of these that it names.
COMPLAINT = (
    rf"{NOT} (?:\w+ )?(?:work|right|correct|good|follow|usable|as expected)|n't$|\banymore\b|\b(?:wrong|incorrect|broken?|bad(?:ly)?"
    r"|poor(?:ly)?|terribl[ey]|awful|useless|weird|strange|odd|abnormal|irrelevant|unrelated|messed up|hallucinat\w+)\b"
    r"|不对|不正常|不正确|不理想|不好|不行|不佳|不准|不符|不能用|有问题|出问题|异常|奇怪|离谱|有误|错误的|答错|瞎|坏了|崩了|无关|不相关|幻觉"
)
TOPICS = {
    "flat_loss": LOSS,
    "memory": r"\b(?:memory|v?ram)\b|[显内]存",
    "slow": r"\b(?:speed|latency|throughput|per second)\b|速度|延迟|每秒",
    "never_stops": r"\b(?:eos|stops?|stopping)\b|停止|结束符",
    "differs": CHANGED,
    "worse": TUNED,
    "garbage": rf"{OUTPUT}|{SAYS}",
}
