# Every sentence of a finding, under the kind of statement that it words. A value that is a statement is worded in place.

text: "{{ text }}"
failed.later: "After that was found, this failed: {{ error }}"
failed.stage: "The search for the stage failed: {{ error }}"
failed.roundings: "Other stock ways to compute the model could not be tried ({{ error }})."
failed.search: "The search for the faulty module or setting failed: {{ error }}"
of_request: >-
  In {{ '' if name.startswith('line ') else 'request ' }}{{ name }}: {{ said }}
in_request: >-
  In {{ '' if name.startswith('line ') else 'request ' }}{{ name }}:
earliest: >-
  Request {{ name }} differs {{ 'earlier, ' if also else '' }}at output token {{ index }}.

# Places
where.steps: >-
  averaged over the logits or logprobs of {{ count }} output tokens
where.step: >-
  in the logits or logprobs of output token {{ step }}
where.choice: >-
  at output token {{ step }}, where live chose a token that is {{ nats|digits(3) }} nats less likely than the best
where.head: >-
  in layer {{ layer }} {{ side }}, head {{ head }} of the KV cache, averaged over its positions
where.slot: >-
  in layer {{ layer }} {{ side }}, head {{ head }}, position {{ position }} of the KV cache
where.cache: in the cache{% if layer is not none %}, first in layer {{ layer }} {{ side }}{% endif %}
where.state: in {{ state }} after the {{ 'output' if final else 'prompt' }}
state: >-
  the {{ {'conv': 'convolution', 'tail': 'compression tail', 'compressed': 'compressed'}.get(role.partition('.')[0],
  role.partition('.')[0])|replace('state', "model's") }} state{% if '.' in role %} {{ role.partition('.')[2] }}{% endif %}{% if layer is not none %} of
  layer {{ layer }}{% endif %}
where.logits: >-
  in the logits, first at output token {{ step }}
tensors: "{{ sides|join(' and ') }} of {{ layers|listed('layer', total) }}"
ratio: >-
  {{ ratio|times }} what rounding gives, {{ where }}
edit: >-
  {% if removed and added %}the ids {{ removed }} became {{ added }}{% elif added %}the ids {{ added }} were added{% else
  %}the ids {{ removed }} were removed{% endif %} at position {{ start }}{% if seen != asked %} ({{ seen }} tokens in
  place of {{ asked }}){% elif not removed %}, and as many are missing at the end{% endif %}
placeholders: >-
  live's prompt has {{ seen }} image placeholders, where the model's processor gives {{ asked }} for {{ 'this picture' if pictures == 1
  else 'these pictures' }}. Check the size that live resizes to, and how it tiles
miscount.pictures: >-
  the server counted {{ seen }} prompt tokens, where the model's template and processor give {{ asked }}, of which {{ placeholders }} are image
  placeholders. It shows no ids, so check the number of placeholders and the tokens around them
miscount: the server counted {{ seen }} prompt tokens, and {{ asked }} were sent

# The reason for a verdict
exact: >-
  Live's results are bit-equal to the reference's.
within: >-
  {% if ratio < 0.05 %}The error is far smaller than rounding gives, so live may be more precise than it was judged
  to be.{% else %}The error is only rounding: on average it is {{ ratio|times }} the reference's own rounding error.{%
  endif %}
within.ids: >-
  Each token that live chose is the oracle's best, or within rounding of it. Live showed only token ids, so a small fault
  could hide.
within.more: >-
  At first there was too little evidence to call it, so live {% if by == 'tokens' %}ran the prompt again for {{ count }} output
  tokens{% else %}ran {{ count }} other prompts{% endif %}. The error there is only rounding.
recurs: >-
  The error is {{ ratio }}. That alone is too near the bound to call, but live is over a bound on all of {{ count }} other
  prompts too.
together: >-
  No one request is clearly wrong, but most of the {{ count|number(',') }} are over the bound: the median error is {{
  ratio|times }} what rounding gives.
within.batch: The error is only rounding.
beyond.batch: >-
  No one rollout is clearly wrong, but over {{ tokens|number(',') }} tokens{% if part %} {{ part }}{% endif %} the mean error is {{
  ratio|times }} what rounding gives.
batch_part: >-
  {{ {'position': 'at the output positions', 'length': 'in rollouts of length', 'step': 'of step', 'version': 'of version'}[by] }} {{ label }}
sampler: >-
  {% if raw %}temperature 1, with no top-k or top-p{% else %}temperature {{ temperature|number('g') }}{% if top_k or top_p < 1 %},
  renormalised after {{ ([('top_k=' ~ top_k) if top_k else '', ('top_p=' ~ top_p) if top_p < 1 else '']|select|list)|both }}{% else %}, with no
  top-k or top-p{% endif %}{% endif %}
sides.differ: >-
  the {{ side }}'s logprobs are those of {{ own }}. The tokens were sampled with {{ right }}, which is what the {{ 'trainer' if
  side == 'rollout' else 'rollout' }}'s logprobs have
sides.declared: the tokens fit a temperature of {{ temperature|number('g') }}, where {{ declared|number('g') }} is declared
sides.undecided: >-
  The rollout's logprobs are those of {{ rollout }}, and the trainer's those of {{ trainer }}. The tokens do not show which
  was sampled. Give more rollouts, or temperature=.
note.batch: >-
  Over {{ tokens|number(',') }} scored tokens in {{ rollouts|number(',') }} rollout{{ 's' if rollouts != 1 }}, the mean error is {{
  ratio|times }} what rounding gives. The logprobs were judged as those of {% for one in after %}{{ one }}{{ '.' if loop.last else '; or ' }}{% endfor %}
note.sampled: The tokens themselves fit {{ tokens }}, so these are not the logprobs of the distribution that was sampled.
note.uneven: >-
  By {{ 'output position' if by == 'position' else by }}, it is beyond rounding at {{ wrong[:6]|join(', ') }}{{ ', ...' if wrong[6:] }} and
  within it at {{ right[:6]|join(', ') }}{{ ', ...' if right[6:] }}.
note.earlier: "To test for stale weights, name the checkpoints or adapters before this one: earlier=A,B."
note.sides_agree: >-
  The two sides agree with each other, so either both have this fault, or model= and adapter= are not the weights of this step.
note.unscored: "{{ count|number(',') }} more {{ 'has' if count == 1 else 'have' }} no scored token, and so {{ 'was' if count == 1 else 'were' }} not judged."
within.text: >-
  Live's text is the reference's. Live showed only text, so a small fault could hide.
beyond: The error is {{ ratio }}.
near_bound: >-
  The error is {{ ratio }}. That is too near the bound of {{ bound|times }} to call: by chance it could be {{ low|times }}
  to {{ high|times }}. To settle it, {{ 'decode more tokens (raise output=)' if pooled else 'try other prompts' }}{{ '' if in_fp32 else ', or
  run live itself in FP32' }}.
maybe_router: >-
  The error is {{ ratio }}, but most positions are within rounding. In a mixture of experts that decides nothing, as a
  healthy router can flip. The layers' activations (docs/engines.md) would settle it{{ '' if in_fp32 else ', and so would
  running live itself in FP32' }}.
few_positions: >-
  Only {{ count }} output tokens had logits or logprobs, which is too few to judge. Raise output to {{ enough }} or more.
other_text: >-
  Live's text {{ 'is empty' if empty else "differs from the reference's" }}. From text alone, rounding cannot be told from
  a fault. Token ids or logprobs would settle it.
other_prompt: >-
  Live ran another prompt than the one that was sent.
not_finite: >-
  Live has NaN or infinity {{ where }}.
readback: >-
  The decoder does not hold the KV cache that the prefill sent: only {{ exact }} of {{ total }} tensors read back exactly.
not_greedy: >-
  Live is not greedy: at output token {{ step }} it did not choose the token with its own highest score.
beneath: >-
  The error is only {{ ratio|times }} what rounding gives, but it has the pattern of a known fault: it is {{
  fall|number('.1f') }} times smaller once the reference is given that fault too.
beneath.together: >-
  The error is about as small as rounding, but over many tokens it has the pattern of a known fault, which chance does not give.
no_output: >-
  The file has no output, so only its activations can be judged. It can pass if they reach the last layer, have the claimed
  precision, and are each matched to a module or left out in activation.map.
null_logprob: >-
  The logprob of output token {{ step }} is null, which is how many programs write NaN. Nothing passes with such a token.
aborted.not_finite: >-
  The server failed because its model computes NaN or infinity, first at output token {{ step }}.
aborted.repeats: >-
  The server gives up after {{ step }} output tokens, because its model repeats one token over and over.
aborted.rightly: >-
  {{ why }} The tokens up to there show no fault, so the model may do that by right. Lower output to {{ why.values.step }}.
withheld: The error is no larger than rounding, but that is not enough for a pass.
no_floor: >-
  {{ why }}, so nothing can pass against it.
  {% if in_fp32 %}Check the checkpoint's weights and reference.device.{% elif quantized %}The declared quantization alone moves this model that far. For
  weights, give the quantized checkpoint as model; for the rest, audit live once without it.{% else %}Run live at a wider precision, and claim
  that.{% endif %}
far.not_finite: The reference itself has NaN or infinity {{ where }}
far.cache: The reference's own KV cache is {{ share|percent }} off the oracle's {{ where or 'in a typical head' }}
far.logits: >-
  {% if step is none %}The{% else %}At output token {{ step }} the{% endif %} reference's own logits are off the oracle's
  by {{ share|percent }} of their spread
given.not_finite: Live has NaN or infinity.
given.no_floor: The reference or the oracle has NaN or infinity, so there is no floor.
given.masked: At step {{ step }} live's best token is one that the oracle masks.
given.far: >-
  {{ why }}, so nothing can pass against it. Check that the arguments are in the order live, reference, oracle, and that
  all three come from the same model and tokens.

recorded_only: >-
  Recorded, and not judged. Copy traces/ from the run's folder to any machine, and run: driftmatrix traces
  traces/*.safetensors model={{ model }}{% if adapter %} adapter={{ adapter }}{% endif %} precision={{ precision }}

# A trusted server as the reference
trusted.within: >-
  {% if by_choice %}Each token that live chose is the trusted server's best, or as good as tied with it. Live showed only token ids, so a small
  fault could hide.{% else %}Live's logprobs are {{ nats|digits(2) }} nats from the trusted server's, which is only rounding.{% endif %}
trusted.beyond: Live is {{ nats|digits(2) }} nats from the trusted server, {{ where }}. That is {{ ratio|times }} the floor.
trusted.doubt: >-
  Live is {{ nats|digits(2) }} nats from the trusted server, {{ where }}. That is {{ ratio|times }} the floor, {% if processed %}but its
  logprobs may be those after the sampler's settings. Send greedy requests.{% elif claimed %}which is too near the bound to call. Raise output.{% else
  %}but rounding to BF16 could give as much. State live's precision to settle it, as in precision=fp16.{% endif %}
trusted.unsteady: The trusted server differs from itself by {{ nats|digits(2) }} nats, so nothing can pass against it.
trusted.prompt: "Live ran another prompt than the one that was sent: {{ edit }}."
trusted.output: >-
  {% if same %}Live's output is the trusted server's. There were no logprobs to compare, so a small fault could hide.{% else %}There are no logprobs
  to compare, and from the outputs alone rounding cannot be told from a fault.{% endif %}
note.trusted: >-
  The floor is {{ floor|digits(2) }} nats: {% if floor == nats %}the trusted server's own variation{% else %}the usual rounding of {{ (claim or
  'fp32')|upper }}, as the trusted server {{ 'varies by only ' ~ nats|digits(2) if nats else 'gives the same logprobs every time' }}{% endif %}.
note.trusted_sampled: Whether the sampled tokens follow the sampler was not tested.

# Quantization
note.held_quantized: >-
  {% if was_read %}The oracle has the object's own weights ({{ name }}), dequantized.{% else %}The object is quantized ({{ name }}).{% endif %}
off_the_grid: >-
  Live's weights follow a usual grid for quant.weights, but do not meet it. {{ reason }} That is less than the
  quantization's own error, so it may be a fault, or weights that were rounded a little otherwise. Save live's quantized
  weights and give them as model to settle it.
note.quantized: >-
  {% if settled %}Live's weights fit a usual grid for {{ settled }}, so the oracle has that grid too.{% endif %}{% if keys
  %} The allowance for rounding includes the error of {{ keys|join(' and ') }}, so a fault smaller than that would not
  show.{% endif %}
note.server_quantized: >-
  The server reports {% if name %}the quantization {{ name }}{% else %}weights of {{ bits|number('.1f') }} bits on average{% endif
  %}, and model is not quantized. Give the file that it serves as model, to see whether anything else is wrong.
note.undeclared: If that is meant, declare it with {{ key }}.
note.cost: >-
  Apart from the verdict: against quant.source, these weights have a KL divergence of {{ kl[0]|digits(2) }} nats (95 %
  interval {{ kl[1]|digits(2) }} to {{ kl[2]|digits(2) }}) and the same top token at {{ top1[0]|percent }} ({{
  top1[1]|percent }} to {{ top1[2]|percent }}) of {{ positions|number(',') }} positions.
note.converted: >-
  All {{ count }} weights match quant.source{% if worst %}; the furthest, {{ worst }}, is {{ error|percent }} off{% endif
  %}.{% if rescaled %} {{ rescaled }} of them are rescaled by channel, in layers that still compute the same.{% endif %}{% if
  unmatched %} Not compared, as the source has none like them: {{ unmatched[:3]|join(', ') }}{{ ' and others' if unmatched[3:]
  else '' }}.{% endif %}
conversion: >-
  The checkpoint is not a faithful conversion of quant.source. {% for fault in faults %}{{ fault }}. {% endfor %}{% if more
  %}{{ more }} more {{ 'weights differ' if more > 1 else 'weight differs' }} too.{% endif %}
conversion.live: "Against the checkpoint as it is, live is {{ verdict }}:"
converted: "{{ name }} is {{ error|percent }} off its source: {{ how }}"
converted.dropped: It lacks the source's {{ name }}{% if more %}, and {{ more }} more{% endif %}
converted.unknown: no simple change explains that
converted.blank: it {{ 'is all zeros' if zero else 'has NaN or infinity' }}
converted.offset: every value is too {{ 'large' if offset > 0 else 'small' }} by 1
converted.scaled: it is {{ factor|number('.4g') }} times the source, as when a scale is dropped or applied twice
converted.scales: >-
  its signs are right but its sizes are not ({{ factor|number('.3g') }} times the source's overall), so its scales are wrong
  or dropped
converted.transposed: it is transposed
converted.pairing: its rows are in the order for RoPE's other pairing of dimensions
converted.other: it holds the source's {{ name }}
converted.permuted: "{{ count }} of its {{ total }} {{ 'columns' if axis else 'rows' }} are permuted"
converted.frequencies: Its RoPE frequencies are not the source's, as when a scaling is dropped
converted.setting: >-
  Its {{ name }} is {{ value|number(',g') if value is number else value or 'not set' }}, and the source's is {{ source|number(',g') if
  source is number else source or 'not set' }}

# Sampled output
choices.fit: >-
  The {{ tokens|number(',') }} sampled tokens fit the declared sampler on the oracle's logits. Weak evidence: ids alone.
choices.few: >-
  {{ tokens|number(',') }} sampled tokens are too few to test the sampler. About {{ needed|number(',') }}, or logprobs,
  would settle it.
choices.off: >-
  The {{ tokens|number(',') }} sampled tokens do not fit the declared sampler; a healthy route gives such tokens less than
  once in {{ odds|number(',') }} runs. They fit {% if declared %}a temperature of {{ (declared * factor)|number('.2g')
  }}{% else %}{{ factor|number('.2g') }} times the declared temperatures{% endif %}{% if at_edge %} or {{ 'more' if factor > 1
  else 'less' }}{% endif %}{% if declared %}, where {{ declared|number('g') }} is declared{% endif %}.
choices.outside: >-
  At output token {{ step }} live chose a token that the oracle ranks {{ rank|number(',') }} or lower, which {{ key }}={{
  value }} rules out.
choices.unnamed: either the sampler has other settings or the model is wrong, and logprobs would tell which
sampling.declared: the logits or logprobs are right, so live samples with other settings than those declared
choices.unmodelled: >-
  The request used {{ setting }}, which driftmatrix does not model, so its ids cannot be tested. Logprobs would settle it.
choices.text: Sampled text cannot be compared with anything. Token ids would settle it.
sampled: The output is sampled, so two runs cannot be compared.
plugin.skipped: The plug-in says that it does not apply.

# Notes on a verdict
note.processed: >-
  {% if cut %}The logprobs are those after the temperature, top-k and top-p, and were judged as such.{% elif tempered %}The
  logprobs are those after the temperature, and were judged as such.{% else %}The logprobs were judged as raw ones, from before the
  sampler's settings.{% endif %}
note.unmodelled: The request used {{ setting }}, which driftmatrix does not model, so its choice of tokens was not checked.
note.read: >-
  {{ read|number(',') }} requests were read: {% for verdict, count in verdicts %}{{ count|number(',') }} {{ verdict }}{{ '.'
  if loop.last else ', ' }}{% endfor %}{% if listed < read %} The audit lists {{ listed }} of them, the worst
  first.{% endif %}
note.no_output: "Not judged, as they have no output: {{ lines|listed('line') }}."
note.precision: >-
  The file was recorded with precision={{ stated }}, and was judged as {{ claimed }}. Add precision={{ stated }} to hold it
  to that.
note.coarse_logits: >-
  {{ why }}, so the verdict rests on the KV cache, and a fault after the last layer's K and V could hide.
note.coarse_heads: >-
  In {{ count }} of {{ total }} K and V heads the reference is itself over {{ ceiling|percent }} off the oracle, so a
  fault confined to those could hide.
note.coarse_states: >-
  The reference is itself far off the oracle {{ where }}{% if count > 1 %}, and in {{ count - 1 }} more{% endif %}, so a
  fault confined to that could hide.
note.rounding: >-
  {{ 'Live rounds like' if passed else 'Rounding was measured on' }} stock transformers with {{ { 'eager': 'eager
  attention, which rounds the attention scores', 'sdpa': 'SDPA attention', 'summing': 'its sums taken in another order',
  'routing': 'near ties between experts decided the other way', 'coarser': 'one scale for a whole tensor, or the head and
  the embedding quantized too', 'state': 'its states stored in the cell\'s precision after every token',
  'pixels': 'pixels that differ by one level, as between JPEG decoders or resizing libraries'}[rounding] }}.
  Against the reference's own rounding, the error would be {{ ratio|times }} as large.
note.unread: >-
  Not read, and so not checked: {{ names[:5]|map('truncate', 60, true, '', 0)|join(', ')
  }}{% if names[5:] %} and {{ names[5:]|length }} more{% endif %}.
note.server_adapter: >-
  The server applies the adapter {{ names|both }}, and the reference has none. Add adapter= with the folder that peft saved.
note.switched: Each of some prompts was sent under {{ other }} first, and then under the cell's own weights.
served_adapter: "{{ 'the adapter ' ~ name if name else 'the model without an adapter' }}"
note.adapter_not_given: The engine's __init__ has no argument `adapter`, so it was not given the adapter.
note.unread_prompts: Only the prompts were read from the prompt file, not its {{ names|join(', ') }}.
note.logprobs: "{{ count }} of {{ total }} tokens came without usable logprobs, so only their ids were checked."
note.cached: >-
  The server took {{ count }} prompt tokens from a cache{% if cold %} although it was told not to, so its prefill of them
  was not tested. Turn off or empty that cache; or, if the tokens come from a separate prefill server, set
  server.allow_cached=true.{% else %}, so this request did not test its own prefill of them.{% endif %}
note.text: >-
  The reply's text is {{ text|quoted }}, but its token ids spell {{ spelt|quoted }}. Check the server's tokenizer, and
  any proxy that rewrites text.
note.replicas: >-
  Ranks {{ ranks|join(' and ') }} hold the same heads and should agree, but differ, first in layer {{ layer }} {{ side }} (by
  {{ share|percent }}). Rank {{ further }} is the further from the oracle there. The verdict is on the worse replica.
note.streamed: >-
  The model was streamed, so the reference did not decode. First differences come from one pass over live's tokens, and may be
  others at a near tie.
note.sharpness: >-
  A fault would have shown if it made {{ 'the attention scores of every layer' if fault == 'attention_scale' else 'the logits'
  }} too large by as little as {{ size|percent }}.
note.no_room: >-
  Live has no room for the {{ tokens|number(',') }} tokens that this edge needs, so it ran a short request instead. {{ error }}
estimate: >-
  Estimate: about {{ minutes }} minute{{ 's' if minutes > 1 }} and {{ gib|number('.1f') }} GiB of memory, if nothing drifts. The time of
  an outside engine or server comes on top.{% if streamed %} The model is read one layer at a time.{% endif %}
note.half_blocks: >-
  The files hold each block of {{ block }} tokens as all its K and then all its V, as vLLM's CPU back end does. They were put in
  the order of tokens before they were judged.
note.form: >-
  {% if form == 'text' %}The server takes no ids, so each prompt was sent as text that is tokenized to the same ids.{% elif form
  == 'chat' %}The server takes only chats, so each prompt was sent as one, and input does not count the template.{% endif %}{%
  if refused %} It refuses to give logprobs.{% endif %}
note.ambiguous: The server's list of tokens does not settle their ids. None was guessed, so only the text was checked.
unnamed_token: >-
  The server did not say for certain which token it chose at output token {{ step }}, and the likeliest one does not fit. It may
  be wrong, or have stopped on an end token of its own. Use a dialect that returns ids.
note.hits: >-
  {% if hits %}{{ hits }} of the {{ warm }} requests that could hit a cache did, by live's own count.{% elif reported
  %}Live counted no cache hit in the {{ warm }} request{{ 's' if warm != 1 }} that could have had one.{% else %}No cache
  hit could be confirmed, as live does not count cached tokens. If it has no prefix cache, this workload showed nothing
  more than a single request.{% endif %}
no_hit: >-
  The error is no larger than rounding, but the request was meant to hit a cache and did not, so nothing was shown. Turn
  the prefix cache on, or make the prompts (the key input) longer than one of its blocks.
only_warm: >-
  It fails only {{ 'on a cache hit' if confirmed else 'when live has seen the start of the prompt before' }}: the same prompt
  passes cold.
not_cancelled: >-
  The request that was to be cancelled {{ 'was refused' if refused else 'ended first' }}, so no cancellation was tested. It asks
  for {{ output }} tokens, four times the output.
  {{ "Lower output until that fits the server's context." if refused else 'Raise output.' }}
compare.workload: The second server is not sent a workload. Audit it in a cell of its own.
note.trend: >-
  {% if first is none %}Without logprobs, it cannot be said whether the error grows over the {{ count }} requests.{% else
  %}Over {{ count }} requests the error {{ 'grows' if grows else 'does not grow' }}: it is {{ first|times }} what rounding
  gives in the first third and {{ last|times }} in the last.{% endif %}
note.offset: >-
  {% if done %}The replay decoded on from those positions, as the engine's own decoder would.{% else %}The replay could
  not decode on from those positions, so its tokens may differ for that reason alone.{% endif %}
replay: >-
  From this cache the reference goes on with {{ live|quoted }}, {% if own is none %}as it does from its own{% else %}and
  from its own cache with {{ own|quoted }}{% endif %}.

# Stages
shape: >-
  {% if width %}a prefill in pieces of {{ width }} tokens{% else %}a prefill of the whole prompt at once{% endif %}
shape.padded: >-
  {{ side }} padding to {{ width }} tokens
shape.unshaped: >-
  live's prefill, at the reference's shape
differs: >-
  The output first differs at token {{ index }}{{ {true: ', before any end token', false: ', after the end token', none:
  ''}[before_eos] }}.
rerun_drifts: >-
  The first run {{ 'could not be judged' if first == 'inconclusive' else 'passed' }}, but live is wrong {{ {'repeat':
  'when it runs again', 'kv_repeat': 'when its prefill runs again', 'solo': 'when the request runs alone', 'prefix_cache':
  'when the same prompt is sent again with the prefix cache on', 'lane_reuse': 'on the blocks of a cancelled
  request'}[probe] }} (probe {{ probe }}).
fault.prefill_shape: >-
  With {{ shape }} live is right, so look at how it cuts, pads or batches the prompt.
fault.handover: >-
  The prefill's own cache is right, so look at how it is copied to the decoder.
fault.decode: >-
  The prompt's KV cache is right, so the fault comes after the prefill, in the decode steps.
fault.head: >-
  K and V are right in every layer, so look at the last layer, the final norm and the output head.
fault.nondeterminism: >-
  Two runs of the same request differ by more than rounding, so look for a race or for memory that is not cleared.
grows_gradually: >-
  The prompt's cache is under its bound, but the error rises only gradually after it, so the prefill may have the fault too.
gone_alone: >-
  It goes away when the request runs alone.
repeats_differ: >-
  Repeats of the request differ, but only by rounding.
second_run_off: >-
  This run is within rounding, but a second run of the same request is not.
unsteady: >-
  Two runs of live do not give the same bits.
by_shape: >-
  This is rounding, not a fault. The reference gives live's tokens too with {{ own }}, in place of {{ reference }}.
from_shape: >-
  It starts with how the prefill is cut, padded or batched.
rounding: >-
  This is rounding, not a fault{% if steps is not none %}: the two rival tokens {% if steps == 0 %}tie in {{ dtype }}{%
  elif steps < 1 %}nearly tie{% else %}score only {{ steps|number(',.0f') }} {{ dtype }} step{{ '' if steps|round == 1
  else 's' }} apart{% endif %}{% endif %}.
oracle_picks: >-
  The {{ oracle }} oracle picks {{ {'live': "live's token", 'reference': "the reference's token", 'neither': 'a third
  token'}[prefers] }}.
same_cache: >-
  The difference comes from the decode steps, since live's prefill gave the same KV cache as the reference's.
carrier: >-
  The difference comes from {% if travels and stays %}the prefill's KV cache and from the decode steps, and either is enough{%
  elif travels %}the prefill's KV cache, not from the decode steps{% elif stays %}the decode steps, not from the prefill's KV
  cache{% else %}the prefill's KV cache and the decode steps together{% endif %}.{{ ' Padding is not the cause.' if not_padding
  else '' }}
unsettled: >-
  {% if hidden %}{{ route|opening }} shows too little to tell whether this starts in the prefill or in the decoder.{% elif
  probed %}The probes could not tell at which stage this starts.{% else %}Add probes=auto to look for the stage at which
  this starts.{% endif %}{% for name in ruled_out %}{{ ' Ruled out: ' if loop.first else ', ' }}{{ {'pieces': "the
  prefill's pieces", 'neighbours': 'other requests in the batch', 'nondeterminism': 'a difference from run to
  run'}.get(name, name) }}{{ '.' if loop.last else '' }}{% endfor %}

# Probes
cannot: >-
  {{ route|opening }} {{ {
  'rerun': 'cannot be run again', 'Prefills': 'cannot prefill alone', 'Resumes': 'cannot resume from a cache',
  'Varies': 'cannot run with other keys', 'Warms': 'has no prefix cache to ask for', 'HasSecond': 'has no second server',
  'ShowsLanes': 'does not show its blocks', 'HasFrontEnd': 'has no tokenizer of its own to test',
  'cache': 'does not show its KV cache here'}[ability] }}.
outcome: >-
  {% if changed %}{{ {'live': "gives live's tokens", 'reference': "gives the reference's tokens", 'both': 'changes bits
  but no token', 'neither': "gives neither side's tokens"}[gives] }}{{ ', with an error beyond rounding' if drifts else ''
  }}{% else %}gives the same bits as before, so that is not the cause{% endif %}
compare.none: There is no second server. Give one in server.compare_url.
compare: >-
  The second server is {{ second }} and the first {{ first }}. {% if apart is not none %}They part at output token {{
  apart }}{% elif same_text %}Their output is the same{% else %}Their text differs{% endif %}. The second: {{ reason }}
token: >-
  {% if whose %}{{ "live's" if whose == 'live' else "the reference's" }} {{ piece|quoted }}{% else %}{{ piece|quoted }}
  (id {{ id }}){% endif %}
forced_prefix: >-
  At output token {{ step }} the two rival tokens {% if tied %}tie in {{ dtype|upper }}, with a logit of {{
  logit|number('g') }}, on {{ 'both caches' if tied[1:] else "live's cache" if tied == ['live'] else "the reference's
  cache" }}{% else %}do not tie in {{ dtype|upper }}{% endif %}. An FP32 decoder, which starts from the rounded cache,
  picks {{ on_reference or 'neither' }} on {% if on_reference == on_live %}both caches{% else %}the reference's cache and
  {{ on_live or 'neither' }} on live's{% endif %}.{% if oracle %} The oracle, which also computes the cache without
  rounding, picks {{ oracle }} by {{ lead|digits(2) }} in the logits.{% endif %}{% if not changed %} The two caches
  give the same bits here.{% endif %}
front_end.no_tokenizer: The model has no tokenizer to compare with.
front_end: >-
  {{ {'text': 'Given the prompt as text', 'chat': 'Given the prompt as a chat', 'parts': 'Given a chat with its content in parts',
  'tools': 'Given a chat with tools', 'tool_result': "Given a chat with a tool's call and result", 'ids': 'Given ids that no tokenizer would
  choose'}[way] }}, the server does not run the ids that {{ 'were sent' if way == 'ids' else "the model's own tokenizer and
  template give" if way != 'text' else "the model's own tokenizer gives" }}: {{ edit }}.{% if others %} {{ others }} more of
  the forms that were sent {{ 'differ' if others > 1 else 'differs' }} too.{% endif %}
front_end.edit: >-
  at position {{ start }}, {% if removed == added %}{{ added|quoted }} is cut into other tokens{% elif removed and added
  %}{{ removed|quoted }} became {{ added|quoted }}{% elif added %}{{ added|quoted }} was added{% else %}{{ removed|quoted
  }} is missing{% endif %} ({{ seen }} tokens in place of {{ asked }}){% if slip %}, {{ {'tokenized_again': 'so it turns
  ids into text and tokenizes that', 'doubled_bos': 'a doubled BOS', 'added_bos': 'a BOS that the model does not use',
  'missing_bos': 'a missing BOS', 'thinking_on': 'so thinking is left on', 'thinking_off': 'so thinking is off',
  'no_template': 'so no template is applied', 'no_options': 'so chat_template_kwargs is ignored',
  'no_generation_prompt': 'so the generation prompt is lost', 'no_tools': 'so the tool block is dropped', 'no_tool_calls':
  "so the assistant's tool calls are dropped", 'arguments_as_text': "so a call's arguments reach the template as a text",
  'no_pictures': 'so the pictures are dropped', 'content_as_list': 'so content is printed as a list', 'no_system': "so the template's default system prompt is left out"}[slip]
  }}{% endif %}{% if evidence != 'ids' %}. The server shows no ids, and this edit fits its {{ 'count of tokens' if
  evidence == 'count' else 'logprobs' }}{% endif %}
front_end.misfit: its logprobs are not those of that prompt ({{ reason }})
front_end.by: "{{ 'the same, by their ' ~ evidence if evidence else 'not shown' }}"
front_end.same: >-
  {% if same %}The server runs the model's own ids for a prompt sent as {{ same|join(', ') }}.{% endif %}{% if counted %} For {{
  counted|join(' and ') }}, only their number could be compared.{% endif %}{% if unknown %} For
  {{ unknown|join(' and ') }} it did not answer, or showed too little.{% endif %}
head_precision.not_bf16: It asks what an FP32 head does for BF16, and this cell is {{ precision }}.
head_precision: >-
  {% if after is none and before is none %}With an FP32 output head the tokens are equal, as they were without.{% elif
  after is none %}An FP32 output head removes the difference at token {{ before }}, and none follows in {{ output }}
  tokens.{% elif before is none %}An FP32 output head is no fix: the tokens were equal, and with it they differ at token
  {{ after }}.{% elif after == before %}An FP32 output head is no fix: the first difference is still at token {{ before
  }}.{% else %}An FP32 output head is no general fix: it moves the first difference from token {{ before }} to {{ after
  }}.{% endif %}
importers: >-
  Decode logits are {{ '' if equal else 'not ' }}bit-equal between the direct and the paged importer, and
  {{ exact }}/{{ total }} readbacks of the request are exact.
kv_repeat.stable: "The prefill is stable: first token, K and V are bit-equal on a second run."
kv_repeat: >-
  The prefill is not stable: a second run has the same K in {{ same_keys }} and the same V in {{ same_values }} of {{
  layers }} layers, and {{ 'the same' if same_token else 'another' }} first token. The two are up to {{ ratio|times }} as
  far apart as rounding gives.
kv_replay: >-
  On live's cache, the reference's decoder {{ travels }}. {% if stays %}On the reference's cache, live's decoder {{ stays
  }}.{% else %}{{ cannot }}{% endif %}
lane_reuse: >-
  {% if leaks %}Something leaks: on a cancelled request's blocks, the result differs from that in a fresh
  pool.{% else %}Nothing leaks: on a cancelled request's blocks, the result is bit-equal to a fresh pool's.{% endif %}
matched_prefill.unknown: Live's piece size is not known. List sizes to try in probe.widths.
matched_prefill: >-
  {% for shape, outcome in shapes %}With {{ shape }}, the reference {{ outcome }}. {% endfor %}{% if unshaped %}At the
  reference's shape, live's prefill {{ unshaped if changed else 'is bit-equal to the reference' }}.{% endif %}
padded_prefill.unknown: Live's width and padding are not known.
padded_prefill.no_pads: Live's prefill of this prompt has no pads.
padded_prefill: >-
  With {{ shape }}, the reference {{ outcome }}.{% if live_cache %} Its cache is then live's, bit for bit.{% endif %}
prefix_cache.earlier: >-
  The {{ 'cold request' if cold else 'request that fills the cache' }} is beyond rounding, and the warm one is not.
prefix_cache.no_hit: >-
  {% if before %}The cold request already had {{ before }} cached tokens{% else %}The server reported no cache
  hit{% endif %}, so this is no evidence.
prefix_cache.sampled: >-
  {% if hit is none %}The server does not say whether its cache was hit{% else %}{{ hit }} tokens came from the cache{%
  endif %}; the warm request {{ {'drift': 'is beyond rounding', 'noise': 'is within rounding'}.get(verdict, 'cannot be
  judged') }}.
prefix_cache: >-
  {% if hit is none %}The server does not say whether its cache was hit{% else %}{{ hit }} tokens came from the cache{%
  endif %}; {% if changed %}the warm request has {{ "the cold one's tokens" if same_tokens else 'other tokens than the
  cold one' }}, and {{ {'drift': 'is beyond rounding', 'noise': 'is within rounding'}.get(verdict, 'cannot be judged')
  }}{% else %}warm and cold are bit-equal{% endif %}.
repeat: >-
  {% if not changed %}Live is repeatable: a second run gave the same bits.{% else %}Live is not repeatable: a second run
  gave {% if moved is none %}other bits, though the same tokens{% else %}other tokens, from output token {{ moved }} on{%
  endif %}.{% endif %}
solo.already: The request already ran alone.
solo: >-
  {% if not changed %}Other requests are not the cause: run alone, this one gives the same bits.{% elif gives == 'live'
  %}Other requests are not the cause of the first difference: run alone, this one has it too. They change only {{ 'bits'
  if same_tokens else 'later tokens' }}.{% else %}Other requests change this one's {{ 'bits' if same_tokens else 'tokens'
  }}: run alone, it {{ outcome }}.{% endif %}

# Causes. Each has what was fitted, and then how it was allowed for.
cause: >-
  {% if name == 'unexplained' %}The cause was not found. {{ detail|opening }}.{% else %}Cause {{ name }}: {{ detail }}.{%
  if also and not detail.values.get('equal') %} The cause {{ also|join(' or ') }} fits too.{% endif %}{% set step = { 'overflow': 'Look for a value that
  overflows its dtype there', 'missing_slots': 'Check the block table, and what is written to the cache', 'dtype_bits':
  'Check the dtype in which the cache is written and read', 'head_order': 'Check how heads are split and joined',
  'layer_order': 'Check the order in which layers are copied', 'rope_pairing': "Check RoPE's pairing, and whether the
  converter reorders the rows of Q and K", 'qk_norm': 'Apply that norm before RoPE', 'rope_precision': "Compute RoPE's
  table in FP32", 'layout': "Make the cache's writer and its reader agree on the order of the axes", 'token_shift': 'Check
  the offset between tokens and logprobs' if 'fit' in detail.values and detail.values.fit.kind == 'shifted_logprobs' else 'Check
  the offset at which the cache is written', 'stale_weights': 'Check that each update reaches live and empties its prefix
  cache, and that model= is the checkpoint of this step', 'norm_epsilon': "Use the epsilon in the model's config", 'scale': 'Look for a
  scale that is dropped or applied twice', 'positions': 'Check the position ids', 'rope_theta': "Use the RoPE settings in
  the model's config", 'sampling': 'Take both logprobs after the settings that tokens are sampled with' if detail.kind == 'sides.differ' else "Check live's default sampling settings", 'mask': 'Check the attention mask',
  'prompt_ids': none if detail.kind in ('placeholders', 'miscount.pictures') else 'Check the tokenizer, the template and the BOS' if 'ours' in detail.values else
  'Check the tokenizer and the BOS', 'tool_parser': "Check the server's tool-call parser", 'image_processing': 'Follow preprocessor_config.json', 'foreign_block': 'Check whether blocks are shared or reused too
  early'}.get(name) %}{% if step %} {{ step }}.{% endif %}{% endif %}
fitted: >-
  {% if module and 'paths' not in fit.values %}in {{ module }}{{ ', that is in every layer' if '*' in module and not layers
  else '' }}, {% endif %}{{ fit }}{% if layers %}, {{ layers }}{% endif %}{% if part %}, at {{ part|listed('position') }}
  only{% endif %}{% if decoder_only %}, in the decode steps only{% elif prefill_only %}, in the prefill only{% endif
  %}{% if ratio is not none and brief and not other_positions %}. That explains the error{% elif ratio is not none %}. {% if name in ('foreign_block', 'missing_slots') %}In the rest of the {{
  'output' if in_output else 'prompt' }}, the error is only{% else %}Apart from this fault, the error is only{%
  endif %} {{ ratio|times }} what rounding gives{% endif %}{% if other_positions %}, except at {{
  other_positions|listed('position') }}, where something else is wrong{% endif %}{% set shown = 1 if brief else equal|length %}{% for other in equal[:shown] %}{{
  '. The evidence cannot tell this from: ' if loop.first else '; or ' }}{{ other }}{% endfor %}{% if more or equal[shown:] %}; or {{
  (more or 0) + equal[shown:]|length }} more{% endif %}
equal: "{% if module and 'paths' not in fit.values %}in {{ module }}, {% endif %}{{ fit }}"
in_layers: in the {{ kind }} layers only ({{ layers|listed('layer') }})
suspects: >-
  {{ 'The error is within the bounds, but it' if passes else 'The error' }} points to {{ paths[0] }}{% if paths[1:] %}, and
  less to {{ paths[1:]|join(' and ') }}{% endif %}. That is a suspicion and no conviction: no known fault there reproduces live.
phase.prefill: >-
  The prefill is wrong: {% if step %}output token {{ step }} is also wrong when live is asked for it as the first token
  after a longer prompt{% else %}output token 0 is off, and no decode step comes before it{% endif %}.{% if start %} It is
  right for a prompt of {{ (start - 1)|number(',') }} tokens, and wrong from {{ start|number(',') }} on.{% elif start == 0 %} It is
  wrong even for a prompt of {{ length }} tokens.{% endif %}
phase.decode: >-
  {% if steps %}Output {{ steps|listed('token') }} {{ 'are' if steps[1:] else 'is' }} wrong when decoded, and right when
  live is asked for {{ 'each' if steps[1:] else 'it' }} as the first token after a longer prompt.{% else %}Output token 0,
  which the prefill alone gives, is right, and the tokens straight after it are wrong.{% endif %} So the fault is in
  decoding, or in the cache that the prefill leaves for it.
misread: >-
  live {{ {'ignored': 'ignores ' ~ key, 'twice': 'applies ' ~ key ~ ' twice', 'default': 'has a default for ' ~ key,
  'inverse': 'inverts ' ~ key, 'shifted': 'has ' ~ key ~ ' off by one layer'}.get(how, 'misreads ' ~ key) }}: it uses {{
  value|setting }}, where {{ 'config.json' if stated else 'the model' }} has {{ own|setting }}
small_weight: >-
  {{ paths|both }} {{ 'are' if paths[1:] else 'is' }} {{ {'zeros': 'left out or not loaded, as if all zeros', 'ones':
  'left out or not loaded, as if all ones', 'absent': 'left out', 'exponent': 'loaded as minus its exponential, which the model then takes again',
  'reversed': 'in reverse order', 'first_rank': "the first rank's half on both of two ranks", 'halves':
  'in two halves, where the model has interleaved pairs', 'pairs': 'in interleaved pairs, where the model has two halves',
  'plus': 'too large by 1, as when conventions for 1 + weight are mixed',
  'minus': 'too small by 1, as when conventions for 1 + weight are mixed'}.get(way) or 'multiplied by ' ~ factor|number('.6g')
  }}{{ ', as when each of ' ~ factor|int ~ ' ranks adds it' if way == 'factor' and factor in (2, 4, 8) else '' }}
skipped: "{{ paths|both }} {{ 'are' if paths[1:] else 'is' }} left out, and {{ 'their' if paths[1:] else 'its' }} input is passed on"
dropped: the output of {{ paths|both }} is left out
open_gate: the gate {{ paths|both }} is left out, as if it were always 1
norm_kind: >-
  {{ paths|both }} {{ 'take' if paths[1:] else 'takes' }} {{ 'the mean out, as LayerNorm does, where the model has RMSNorm'
  if centred else 'no mean out, as RMSNorm does, where the model has LayerNorm' }}
norm_groups: >-
  {{ paths|both }} {{ 'normalise' if paths[1:] else 'normalises' }} {{ 'each head by itself, where the model takes all heads together'
  if by_head else 'all heads together, where the model takes each by itself' }}
other_weight.halves: the gate's half and the up projection's half of {{ paths|both }} are swapped
mask.everywhere: >-
  every layer has the sliding_window of {{ window|number(',') }} tokens, also those that the model's layer_types gives none
narrow_module: "{{ paths|both }} {{ 'compute' if paths[1:] else 'computes' }} in {{ dtype }}"
unexplained: >-
  {% if where %}The error first exceeds rounding {{ where }}{% if computed %}. Layer {{ layer }}'s K and V are computed
  from the output of layer {{ layer - 1 }}, so look at the attention and the MLP of layer {{ layer - 1 }} first, and then
  at the input norm and projections of layer {{ layer }}{% endif %}{% if stored %}. The cache is stored as {{ stored }},
  which is coarser than precision claims{% endif %}{% elif cache %}The KV cache is right, so look at what follows the last
  layer's K and V{% else %}Check that model and precision say what live really runs. A KV dump or activations would locate
  the fault (docs/engines.md){% endif %}{% if temperature %}. The choices also fit sampling at a temperature of about {{
  temperature|number('g') }}; if live samples, declare temperature={% endif %}{% if failure %}. Part of the search failed:
  {{ failure }}{% endif %}
unexplained.state: >-
  The error first exceeds rounding {{ where }}{% if failure %}. Part of the search failed: {{ failure }}{% endif %}
states: >-
  the {{ kinds|join(' and ')|replace('conv', 'convolution') }} state{{ 's' if kinds[1:] or layers|length != 1 else '' }}{% if
  layers %} of {{ 'every layer that has one' if layers|length == total and total > 1 else layers|listed('layer') }}{% endif %}
state_zero: the decoder started from zeros in {{ states }}
state_zero.piece: >-
  only the tokens from position {{ start }} on went into {{ states }}, as when each piece of the prompt starts from zeros
state_axes: >-
  the {{ {(-2, -1): 'last two axes', (-3, -2): 'first two axes', (-3, -1): 'first and last axes'}[axes[0], axes[1]] }} are
  swapped in {{ states }}
state_shift: >-
  {% if shift < 0 %}the prompt's last {{ 'token is' if shift == -1 else -shift ~ ' tokens are' }} missing from{% else
  %}{{ 'one output token' if shift == 1 else shift ~ ' output tokens' }} already went into{% endif %} {{ states }}
state_shift.pads: "{{ pads }} pad{{ 's' if pads > 1 else '' }} after the prompt went into {{ states }}"
state_shift.twice: the prompt's last token went twice into {{ states }}
state_stale: only the first {{ tokens }} of the prompt's {{ prompt }} tokens are in {{ states }}
state_stale.kept: the prefill went on from what the request {{ request }} had left in {{ states }}
state_stale.unwritten: the decoder never wrote to {{ states }}
state_foreign: the values in {{ states }} are those of the request {{ request }}
state_foreign.left: the values in {{ states }} are those that the request {{ request }} ended with
state_foreign.unknown: >-
  the prefill was right, but the values in {{ states }} have nothing to do with this prompt. They are of the model's usual
  size, so they are probably another request's
dtype_bits: "{{ written }} bits were read as {{ read }} in {{ tensors }}"
foreign_block: >-
  {{ range(start, stop)|listed('position') }} hold values of the usual size that are unrelated to this prompt, in {{
  tensors }}
head_order: >-
  {% for head in range(order|length) if order[head] != head %}{% if loop.index <= 4 %}{{ 'KV' if loop.first else ','
  }} head {{ head }} holds head {{ order[head] }}{{ "'s values" if loop.first else "'s" }}{% elif loop.last %}, and {{
  loop.length - 4 }} more{% endif %}{% endfor %}, in {{ tensors }}{{ ', though not all of them have this order' if varies
  else '' }}
kv_quantized: >-
  values lie on {% if grid and not group %}the grid of {{ grid }}{% elif grid %}{{ 'a' if grid[0] == 'U' else 'an' }} {{ grid }} grid with a scale for each {{ {
  'head': 'token and head'}.get(group, group) }}{{ ' values' if group is number else '' }}{% else %}a grid of at most 256
  distinct values in each head, as FP8 or INT8 with a fixed scale gives,{% endif %} in {{ tensors }}
kv_quantized.logprobs: >-
  the logprobs fit a KV cache in {{ grid }}{% if group %}, with a scale for each {{ group }} values{% endif %}
layer_order: >-
  in the cache, {% for layer, source in moved[:3] %}{{ '' if loop.first else ', ' }}layer {{ layer }} holds layer {{ source
  }}{% endfor %}{% if moved[3:] %}, and {{ moved[3:]|length }} more{% endif %}
layout.sides: K and V have changed places in {{ tensors }}
layout: >-
  pages of {{ page }} tokens were written as [{{ written|join(', ') }}] and read as [{{ read|join(', ') }}], in
  {{ tensors }}
mask.none: >-
  tokens can see later tokens, as there is no causal mask
mask.next: >-
  each token can also see the next one
mask.self: >-
  no token can see itself
mask.window: >-
  each token sees only a window of {{ window }} tokens
mask.blind: >-
  each piece of {{ piece }} tokens cannot see the pieces before it
mask.open: >-
  inside each piece of {{ piece }} tokens, tokens can see later ones
mask.pads: >-
  tokens can see {{ pads }} pads on the left
missing_slots: >-
  the cache holds {{ 'NaN, as in memory that was never written,' if nan else 'zeros' }} in {{ tensors }}, {{
  heads|listed('head', head_count) }}, {{ positions|listed('position', position_count) }}
norm_epsilon: >-
  the norm uses epsilon {{ epsilon|number('g') }}, where the model has {{
  model_epsilon|number('g') }}
overflow: >-
  NaN or infinity first appears {{ where }}{{ ', and earlier layers are within rounding' if layer else '' }}
overflow.head: >-
  the cache is within rounding, and NaN or infinity first appears after the last layer's K and V
positions: >-
  {% for token in tokens[:3] %}token {{ token }} has position {{ positions[loop.index0] }}, {% endfor %}{{ '..., ' if
  tokens[3:] else '' }}and later tokens count on from there
positions.decode: each output token is {{ shift|abs }} position{{ 's' if shift|abs > 1 else '' }} {{ 'ahead of' if shift > 0 else 'behind' }} its own
positions.frozen: every output token has position {{ position }}
positions.restart: the prompt's positions start again from 0 in each piece of {{ piece }} tokens
positions.pads: token 0 has position {{ pads }}, as {{ pads }} pads on the left were counted and not masked
prompt_ids: "the cache is of another prompt: {{ edit }}"
rope_pairing: >-
  {{ {'stored_adjacent': 'K is stored with adjacent pairs; for a dump, declare kv.rope=adjacent',
  'stored_reordered': 'K was reordered from adjacent pairs, though it had halves',
  'adjacent': "live's RoPE pairs adjacent dimensions (interleaved), where the model pairs a head's two halves",
  'reordered': "Q and K were put in the other pairing's order before RoPE"}[pairing] }}
rope_precision: >-
  RoPE's {{ rounded[:-1]|join(', ') }}{{ ' and ' if rounded[1:] else '' }}{{ rounded[-1] }} were rounded to {{ dtype }}
rope_theta.table: >-
  live's RoPE has the model's base but not its scaling{{ ", nor its attention factor" if no_gain else '' }}
rope_theta.unswitched: live's RoPE keeps the frequencies for short sequences past {{ length|number(',') }} tokens
rope_theta.old_keys: >-
  live keeps the keys that it made before the sequence passed {{ length|number(',') }} tokens, where LongRoPE switches its
  frequencies and the whole cache must be computed again
rope_theta.base: >-
  live's RoPE has base {{ base|number(',.0f') }}{{ ' without scaling' if unscaled else '' }}, where the model has {{
  model_base|number(',.0f') }}{{ ", and lacks the model's attention factor" if no_gain else '' }}
rope_theta.scaling: >-
  live's RoPE has a linear scaling by {{ scaling|number('g') }}{{ ", and lacks the model's attention factor" if no_gain
  else '' }}
setting: >-
  {{ {'repetition': 'repetition penalty', 'output_repetition': 'repetition penalty, on the output alone,',
  'presence': 'presence penalty', 'frequency': 'frequency penalty', 'temperature': 'temperature'}[name] }}
sampling.choices: >-
  a {{ setting }} of {{ low|number('g') }}{% if high != low %} to {{ high|number('g') }}{% endif %} explains every token
  that live chose
sampling.logprobs: the logprobs fit a {{ setting }} of {{ value|number('g') }}
sampling.temperature: >-
  the logits are right, but the output is not greedy: its choices fit sampling at a temperature of about
  {{ temperature|number('g') }}. If live is meant to sample, declare temperature=
sampling.unknown: >-
  the logits are within rounding, but from output token {{ step }} the choice is not their best; no penalty fits, so look
  for a temperature or a banned token
scale: >-
  values are scaled by {% if high - low < 0.1 * (high - 1)|abs %}{{ factor|number('.4g') }}{% else %}{{ low|number('.4g')
  }} to {{ high|number('.4g') }}, by head{% endif %} in {{ tensors }}
token_shift: >-
  values sit {{ shift|abs }} position{{ 's' if shift|abs > 1 else '' }} {{ 'later' if shift > 0 else 'earlier' }} than
  they should at {{ positions|listed('position') }}{% if others %} ({{ others }} other position{{ 's' if others > 1 }} moved
  by another distance){% endif %}, in
  {{ tensors }}

# Modules
in_modules: >-
  {% if output %}End to end, live {{ 'is inconclusive' if verdict == 'inconclusive' else 'is within rounding' }}, but the
  activations show a fault.{% endif %}
within.modules: >-
  {% if doubt == 'no_output' %}The activations are within rounding. The file has no output, so nothing after them was
  checked.{% elif doubt == 'few_positions' %}The activations are within rounding up to the last layer, and so is the short
  output.{% elif doubt == 'off_the_grid' %}Every module is within rounding and the declared quantization, though live does
  not round every weight as a usual grid does.{% else %}With the reference made to choose live's experts, every module is within rounding, so the differences
  come from near ties between experts.{% endif %}
tensor: >-
  {% if port == 'logits' %}the logits{% else %}{{ 'its' if own else 'the' }} {{ 'choice of experts' if whole else {'': 'output', 'input': 'input', 'query': 'Q after RoPE', 'key': 'cached K',
  'value': 'cached V', '1': 'second output', '2': 'third output'}.get(port, 'output ' ~ port) }}{{ '' if own
  else ' of ' ~ path }}{% endif %}
operator: >-
  {% if not first %}Another is in{% else %}The fault is in{% endif %} {% if suspects %}{{ suspects[0] }}{% if suspects[2:] %} or a later module up to{% elif suspects[1:] %}
  or{% endif %}{% if suspects[1:] %} {{ suspects[-1] }}{% endif %}{% else %}{{ path }}{% endif %}{% if
  layers[1:] %}, and in the same module of {{ layers|listed('layer', total) if layers|length == total else
  layers[1:]|listed('layer') }}{% endif %}{% if brief and ratio is not none %}, {{ extent }}.{% else %}. Computed from live's own inputs, {% if ratio is none %}{{ tensor }} should be
  finite, and has NaN or infinity{% else %}the error in {{ tensor }} is {{ ratio|times }} what rounding gives there,{% endif
  %} {{ extent }}.{% if followers %} {{ followers }} later tensor{{ 's are' if
  followers > 1 else ' is' }} wrong too, perhaps only because of this.{% endif %}{% endif %}{% if explanation %} Cause
  {{ explanation.values.name }}: {{ explanation }}.{% endif %}{% if narrowing and first %} To narrow it down, also return the output of {{
  narrowing|both }}.{% endif %}
operator.more: "{{ count }} more kinds of module are wrong too. The audit page lists them."
operator.unexplained: no simple explanation fits the error in {{ path or 'the model' }}
extent: >-
  {% if positions %}at {{ positions|listed('position') }}{% elif only %}in the {{ 'prefill' if only == 'prefill' else
  'decode steps' }} only{% else %}at every token{% endif %}{% if heads %}, in {{ heads|listed('head') }}{% endif %}{% if
  channels %}, in {{ range(channels[0], channels[1] + 1)|listed('channel') }}{{ ', where live has zeros' if zero else ''
  }}{% endif %}
explained: >-
  {% if module and 'paths' not in fit.values %}in {{ module }}, {% endif %}{{ fit }}{% if not brief %}. Apart from this fault, the error is only {{ ratio|times }}
  what rounding gives{% endif %}{% for other in also %}. {{ other }}{% endfor %}
explained.also: It fits as well that {% if path and 'paths' not in fit.values %}in {{ path }}, {% endif %}{{ fit }}
activation: it applies {{ function }}, where the model has {{ own }}
attention_scale: the attention scores are {{ factor|number('.4g' if (factor - 1)|abs > 0.01 else '.7g') }} times what they should be
soft_cap: >-
  the attention scores have {% if cap %}a soft cap of {{ cap|number('.3g') }}{% else
  %}no soft cap{% endif %}, where the model has {{ own|number('g') if own else 'none' }}
head_mapping: >-
  {{ {'modulo': 'query head h reads KV head h mod the number of KV heads, as if they were tiled and not repeated',
  'first': 'every query head reads the first KV head', 'next': 'each query head reads the KV head after its own',
  'previous': 'each query head reads the KV head before its own',
  'reversed': 'the query heads read the KV heads in reverse order'}[rule] }}
weight_transposed: the weight is transposed
weight_permuted: >-
  {% if order == 'adjacent' %}the weight's rows are ordered for a RoPE that pairs adjacent dimensions{% elif order %}the
  weight's rows were moved from adjacent pairs into halves, though the checkpoint has halves already{% else %}{{ moved }}
  of the weight's rows are out of place ({% for row in rows %}{{ '' if loop.first else ', ' }}row {{ row }} holds row
  {{ sources[loop.index0] }}{% endfor %}){% endif %}
foreign_image: >-
  live answers for the picture {{ name }} of {{ 'the request before' if back == 1 else 'an earlier request' }}. Check that its caches tell
  pictures apart, and not only their placeholders
foreign_image.own: "{{ 'the pictures are in reverse order' if how == 'swapped' else 'the first picture stands in for the others' }}"
image: >-
  {% if how == 'exif' %}the picture's EXIF rotation is ignored{% elif how == 'alpha' %}the picture is put on {{ colour }}, where transformers
  drops its alpha channel{% elif how == 'bgr' %}the channel order is BGR, so red and blue are swapped{% elif how == 'unscaled' %}the pixel values are not
  divided by 255{% elif how == 'cropped' %}the picture is cropped to a square at its centre{% elif how == 'squashed' %}the picture is squashed
  to a square, where the processor crops it{% elif how == 'padded' %}the picture is padded to a square with {{ colour }}{% elif how == 'size'
  %}the picture is first scaled down to a size of {{ size }} pixels{% else %}the picture is {{ how }}{% endif %}
image.filter: >-
  the picture is resized with the {{ name }} filter{{ '' if antialias else ' without antialiasing' }}{% if own %}, where the processor has {{ own }}{% endif %}
image.norm: >-
  the picture is normalised with {{ name }} mean and deviation, where the processor has image_mean {{ mean|setting }} and image_std {{ deviation|setting }}
positions.mrope: >-
  {{ {'flat': "M-RoPE is left out, so a picture's tokens count on as text does", 'swapped': "M-RoPE's height and width are swapped",
  'dropped': "M-RoPE's height and width are dropped", 'reversed': "M-RoPE's three axes are in reverse order",
  'decoded': "M-RoPE's offset after the picture is lost"}[how] }}
mask.image: >-
  {{ "a picture's tokens attend only to earlier ones, where the model lets them attend both ways" if causal else
  "a picture's tokens attend both ways, where the model's mask is causal" }}
no_deepstack: the vision tower's deepstack features are left out of the first layers
tower.activation: the vision tower computes {{ name }}
in_tower: The picture's way into the model is wrong.
tower.wrong: >-
  {% if is_first %}The first tensor of the vision tower, from {{ path }}, is off by {{ ratio|times }} what rounding gives. So look at how the
  picture is prepared, and then at that module.{% else %}In the vision tower, {{ path }} is wrong: on live's own inputs its error is {{ ratio|times }}
  what rounding gives.{% endif %}
note.tower: "{{ count }} tensors of the vision tower are within rounding."
note.only_pictures: >-
  Requests without a picture pass, so look at how a picture is prepared, at the vision tower, or at how its output is placed among the tokens.
misparsed: The model's tokens are right, and the reply's tool calls are not what they say.
parser.changed: the reply calls {{ name }} with {{ given|quoted }}, where the model wrote {{ written|quoted }}
parser.dropped: the model wrote a whole call of {{ name }} with {{ written|quoted }}, and the reply does not have it
note.malformed_call: The model itself wrote a tool call that is not well formed, so the server's parser is not at fault.
stale_weights: live runs the earlier weights {{ earlier }}
in_prefix: >-
  {{ fault }} for {% if tokens %}the first {{ tokens }} tokens of the prompt{% elif block == 1 %}all of the prompt but its last
  token{% else %}the prompt's whole blocks of {{ block }} tokens{% endif %} only, as when a prefix cache outlives a change of
  weights
adapter.left_out: live runs the model without the adapter
adapter.partly: the adapter is left out in {{ paths|both }}
adapter.unsaved: live ignores the adapter's modules_to_save ({{ names|join(', ') }})
adapter.no_magnitude: live applies the DoRA adapter as plain LoRA, without its magnitudes
adapter.scale: >-
  live applies the adapter at {{ factor|number('.3g') ~ ' times its scale' if factor else 'another scale' }}{% if formula %}, by
  taking the scale to be {{ formula }}{% endif %}
adapter.merged: >-
  the adapter is merged into {{ 'BF16' if bf16 else 'FP16' }} weights, whose rounding is {{ lost|percent }} of the update. Apply it
  unmerged, or keep the merged weights in FP32
adapter.shared_cache: >-
  the prompt is wrong after it was served under {{ other }}, and right when it is served cold. So the prefix cache is
  shared between adapters
shifted_logprobs: >-
  {% if what == 'values' %}each token has the logprob of the token {{ 'before' if shift > 0 else 'after' }} it{% else %}each
  token's logprob is taken from the logits {{ 'one position later, which follow the token' if shift > 0 else 'one position
  earlier' }}{% endif %}
mask.packed: >-
  sequences see each other in the trainer's packing: {{ '' if name.startswith('line ') else 'request ' }}{{ name }} attends to the {{
  'one' if count == 1 else count }} before it{{ '' if restarts else ', and its positions count on from there' }}
weight_quantized: >-
  the weight is quantized to {{ grid }}{% if group %}, with a scale for {{ {'row': 'each row', 'tensor':
  'the whole matrix'}.get(group) or 'each ' ~ group ~ ' values' }}{% endif %}
weight_quantized.all: >-
  live runs {{ grid }} weights {{ {'row': 'with a scale for each row', 'tensor': 'with a scale for each matrix',
  'block': 'in blocks of 128 by 128'}.get(group) or 'in groups of ' ~ group }}, and is otherwise right
other_weight: >-
  it has the weight of {% if name %}{{ name }}{% else %}the same module {{ step|abs }} layer{{ 's' if step|abs > 1 else ''
  }} {{ 'later' if step > 0 else 'earlier' }}{% endif %}
other_weight.swapped: "{{ names|join(' and ') }} have each other's weights"
tied_head: the head has the embedding's weight, though the checkpoint has one of its own and tie_word_embeddings is false
narrow_sums: >-
  the sum is rounded to {{ dtype }} after every {% if block > 1 %}{{ block }} terms{% else %}term{% endif %}, and not
  kept in FP32
lost_shard: >-
  {{ 'input' if inputs else 'output' }} channels {{ first }}-{{ last }} are missing, which is one shard of {{ shards }}
output_scale: the output of {{ paths|both }} is {{ factor|number('.6g') }} times what it should be
unmatched.mapped: activation.map leaves it out.
unmatched.shape: Its shape {{ shape }} is not {{ tokens|join(' or ') }} tokens by the width of any module.
unmatched.short: One token is too few to match it by value.
unmatched.repeats: It repeats {{ site }}, which another tensor shows.
unmatched.near: It is nearly or wholly the tensor at {{ site }}, but may be a later one whose module did little or nothing.
unmatched.unlike: It is like no module's output, and putting it in one's place does not give the tensors after it.
unmatched.contradicted: The tensors after it were not computed from it, so it is not that module's output.
unmatched.decoded: It was computed from the faulty cache.
note.modules: >-
  {{ matched or 'No' }} activation{{ ' was matched to a module' if matched == 1 else 's were matched to modules' }}{% if
  guessed %}, {{ 'all' if guessed == matched else guessed }} of them by their values{% endif %}{% if worst is
  not none and matched %}, and no module is over its bound (at most {{ worst|times }} what rounding gives){% endif %}.{%
  if unmatched %} {{ unmatched }} {{ 'was' if unmatched == 1 else 'were' }} not matched, and so not checked: {{
  names[:3]|map('truncate', 60, true, '', 0)|join(', ') }}{{ ' and others' if names[3:] else '' }}.{% endif %}{% if stored
  %} They hold no more digits than {{ stored }}, and so were judged only to that precision.{% endif %}
note.no_layout: "No module was judged on its own, since {{ why }}."
note.one_request: "The activations of {{ count }} other request{{ 's' if count > 1 else '' }} were not judged."
note.no_activations: "{{ route|opening }} shows no activations here, so activations=true had no effect."
note.many_activations: >-
  Activations would show a faulty module, but would take {{ gib|number('.0f') }} GiB. Shrink the request with
  `driftmatrix repro`, or ask for them with activations=true.
note.none_recorded: Live was asked for activations and gave none. If it is hooked, no module of it ran eagerly on this prompt.
observed_drifts: >-
  The first run {{ 'could not be judged' if first == 'inconclusive' else 'passed' }}, but live is wrong when the request
  runs alone to show its activations. {{ reason }}
note.not_observed: "Live failed when it was asked for activations, so none were judged. {{ error }}"
note.not_again: Run alone to record its activations, the request did not drift, so no module could be named.
