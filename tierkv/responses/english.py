"""The lists of English words that the guards go by."""

NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
AMOUNTS = (
    r"(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|\w+illion"
    r"|half|twice|first|second|third|(?:four|fif|six|seven|eigh|nin|ten)th"
)
NEGATIONS = "not no non never none nothing nobody neither nor except avoid"
PREFIXES = ("un", "in", "im", "il", "ir", "dis", "de", "anti")
ARTICLES = "a an the my some any"
BE = "is are am was were be been being"
AUXILIARIES = f"{BE} do does did can could may might would will should must"
ASKING = "what which how who when where why"
CONJUNCTIONS = "and but or because if while although so"
# Prepositions in one group can stand for each other.
PREPOSITIONS = "of for about on; in on at inside during of; to into for; from; with; by; than; as"
FILLER = f"""{ARTICLES} {AUXILIARIES} i you it they this that there what which how and but have need way per between"""
# One text may have these where the other does not.
VAGUE = """thing stuff item explain list good use get go make take help put actually really exactly
    just still also basically generally usually commonly total overall feel know find"""
ASIDES = "when if while because before after last next"  # A phrase that begins with one can stand anywhere.

# Each is a pattern and what it is read as. Most are ways to ask that do not change the question.
PHRASES = [
    (r"\b(?:can|could|would|will) you\b|\bplease\b|\b(?:tell|give|show) me\b|\bdo you know\b", ""),
    (r"\bi(?: would|'d) like(?: to know)?\b|\bi want to know\b|^i (?:want|need)\b", ""),
    (r"(?:^|(?<=[.,?] ))\s*(?:suggest|recommend|calculate|compute|show|provide)\b", ""),
    (r"^\s*name\b", "list"),
    (r"\b(?:what (?:is|are) )?(?:the |a |some )?(?:best )?(?:steps|ways?|procedure|process) (?:to|for|of)\b", "how"),
    (r"\bhow (?:(?:do|can|should|would|does) (?:i|you|we|one|they)(?: need to| go about)?|to)\b", "how i"),
    (r"\bwhat (?:can|should|do) i do to\b", "how"),
    (r"\b(?:is it )?possible to\b|\b(?:able|allowed) to\b", "can"),
    (r"\b(?:have|has|needs?) to\b", "must"),
    (r"\b(?:going to be|be)(?: like)?\b", "be"),
    (r"\bhow much (is|are)\b", r"what \1"),
    (r"\bhow much (?=(?:do|does|did|will) .*\bcost\b)", "what "),
    (r"(?<=\w )who(?= (?:is|are|was|were|has|have|\w+s)\b)", "that"),
    (r"\b(?:is it|would it be) (?:good|a good idea|advisable|wise) to\b", "should i"),
    (r"\bwhat is the (?:command|syntax|formula|code) (?:to|for)\b", "how"),
    (r"\bwhat (?:does|do) (.+) mean\b|\bwhat is (?:meant by|the (?:meaning|definition) of) (.+)", r"what is \1\2"),
    (r"\b(?:work|figure|find) out\b", ""),
    (r"\bin favou?r of\b", "for"),
    (r"\bwithout\b", "with no"),
    (r"\b(?:what is|what was) the reason(?: for| that| why)?\b|\bfor what reason\b|\bhow come\b", "why"),
    (r"\b(?:(?:at|on) )?what (?:time|date)(?= (?:do|does|did|was|will|should)\b)", "when"),
    (r"\b(?:turn|switch)(?:ing)? on\b", "enable"),
    (r"\b(?:turn|switch)(?:ing)? off\b", "disable"),
    (r"\b(?:search|look)(?:ing)? for\b", "find"),
    (r"\b(?:log|sign) (in|out)\b", r"log\1"),
    (r"\b(?:took|takes?) place\b", "happen"),
    (r"\b(?:a lot|lots|plenty) of\b", "much"),
]
# A word is read as the first of its group. A verb's group ends with its past tense and its participle.
VERBS = """eat ate eaten; write wrote written; speak spoke spoken; make made made; build built built; buy bought bought;
    sell sold sold; pay paid paid; take took taken; give gave given; find found found; teach taught taught;
    catch caught caught; send sent sent; lend lent lent; win won won; lose lost lost; beat beat beaten; bite bit bitten;
    see saw seen; know knew known; grow grew grown; freeze froze frozen; break broke broken; steal stole stolen;
    drive drove driven; choose chose chosen; hold held held; keep kept kept; tell told told; mean meant meant;
    sing sang sung; sink sank sunk; begin began begun; draw drew drawn; feed fed fed; sue sued sued; owe owed owed;
    use used used; die died died; go went gone; fall fell fallen; fight fought fought; hit hit hit"""
SYNONYMS = """i me; have has had having contain; need require; use using; answer reply respond; job occupation;
    problem issue; car automobile; doctor physician; go goes going; big large; bigger larger; biggest largest;
    delete remove erase; write draft compose; buy purchase; start begin; fix repair; show display; explain describe;
    increase raise rise; decrease reduce; get receive obtain; max maximum; min minimum; advantage benefit pros;
    disadvantage drawback downside cons; day daily; fast quick quickly; happen occur; often frequently;
    usual usually typical typically normal normally; choose pick select; make create; price cost; all every each;
    film movie; photo picture; child children kid; help helpful; difference differ; mean definition define;
    summary summarise summarize; sofa couch; fridge refrigerator; tall height; deep depth; far distance; wide width;
    weigh weight; about approximately roughly"""
# Each pair is two sides. A word from one side, where the other text has only the other side, is a change of meaning.
OPPOSITES = """on enable start open allow / off disable stop close block; before earlier / after later;
    more most max maximum / less least fewer min minimum; up increase gain / down lower decrease lose;
    high higher highest above over / low lower lowest below under; good better best / bad worse worst;
    big bigger biggest / small smaller smallest; long longer longest / short shorter shortest;
    fast faster fastest / slow slower slowest; old older oldest / new newer newest young younger youngest;
    advantage / disadvantage risk; add make insert / delete; buy / sell; lend / borrow; teach / learn;
    give send / take get receive catch; import upload input / export download output; ascending / descending;
    accept approve / decline reject refuse; first next / last previous; left / right; hot warm / cold cool;
    login / logout; for / against; show / hide; win beat / lose; read / write; is are do does will / was were did;
    can may / should must; need / have; when / where; who / why; i / you; and / or; today / tomorrow yesterday"""
