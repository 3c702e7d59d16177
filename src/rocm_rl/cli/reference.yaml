# The limits and edge cases of flags and commands. `--help` prints them, and scripts/flag_page.py
# writes them into docs/flags.md. Each entry is a list of paragraphs.

flags:
  hf_checkpoint:
    - >-
      The plan compares the name, shape and type of every stored tensor with `config.json`, and
      refuses a folder that does not fit. A model on the hub is checked after its download, before
      any GPU is used.
    - >-
      If the config has `tie_word_embeddings` but the stored head differs from the embedding, the
      head is trained and exported on its own, as transformers would load it. A Qwen3.5 that was
      saved through `AutoModelForCausalLM` trains, and is exported, as a text model.
    - >-
      Megatron refuses `.bin` weights (the error gives a command that converts them), quantised weights other than block-wise FP8,
      dynamic RoPE scaling, sliding windows, and a bias on the MLP or on the attention's output.
    - >-
      Latent attention's norms use the config's epsilon, as in SGLang and Megatron. transformers
      always uses 1e-6.
  ref_load:
    - >-
      It must have the same config as `--hf-checkpoint`. A Megatron conversion of the model, here or
      in `--load`, is passed over if some rows of each layer equal the Hugging Face weights. If they
      differ, the error gives the command that converts it back.
  dtype:
    - >-
      On a GPU, SGLang's kernels take 16-bit types, so fp32 needs `--engine transformers` or a job
      with no engine.
  prompt_data:
    - >-
      JSONL, JSON, Parquet, CSV and TSV are told apart by their content. Text files may be gzipped,
      UTF-8 or UTF-16, and may have a BOM, CRLF and blank lines. `hf://datasets/OWNER/NAME/FILE` is
      downloaded. `FILE@[a:b]` selects rows like a Python slice.
    - >-
      A table's delimiter is a comma, tab, semicolon or `|`. Its header is the first of the first 21
      lines that names the prompt column. Cells with messages, metadata or tools hold JSON, or the
      form that pandas writes. With semicolons, a label such as `1.250,5` has a decimal comma. A
      number with two possible meanings is an error. So is a last row whose first cell is `Total`,
      `Totals` or `Grand total`, which would otherwise be trained as a prompt.
    - >-
      In Parquet, null fields inside objects are dropped, since Arrow pads each object with the keys
      of the others.
    - >-
      A row may have up to 4 MiB and 32 levels of nesting. An error names the file, the line or row,
      and the cause. Every row is tokenised at the start: 170,000 maths prompts take about 10 s.
  input_key:
    - >-
      It holds text, or a list of messages in OpenAI's or ShareGPT's layout. A role is `system`,
      `developer`, `user`, `assistant`, `tool` or `observation`, and `content` may be a list of text
      parts. Keys and roles ignore letter case, and the key `a.b` reads a nested field.
  use_images:
    - >-
      An image is an `image` part of a message's `content`, in the layout of OpenAI, Anthropic or
      Qwen. It is a path, bytes, base64 or a data URL, of a PNG, JPEG, WebP, GIF or BMP file. A
      row's relative path starts at its file's folder, or else at the working folder. A remote URL
      is never fetched.
    - >-
      A file may have 32 MiB and 64 million pixels, and one side may be 100 times the other. An
      image inside a row counts towards the row's 4 MiB, or 64 MiB in Parquet that has a column of
      bytes. Every image is decoded at the start. It is turned upright, and a transparent ground
      becomes white.
    - >-
      A tool may return a Pillow image or an image part, alone or in a list with text. So may the
      tools of an MCP or OpenEnv server, in base64. Without this flag, a Python tool that returns a
      Pillow image or an image's bytes fails.
      An environment or an agent sends messages with image parts. `sample.prompt` and
      `sample.messages` have them in OpenAI's layout, with data URLs.
    - >-
      If the model samples an image's or a video's token, its turn ends there. SGLang reuses a
      cached prefix only between requests with the same images, so a turn that adds an image reads
      the whole history again.
    - >-
      The plan looks for images in the first 100 rows of a local file, if the model has a vision
      tower. It assumes one image of `--max-image-pixels` in each prompt. A model with another tower
      than Qwen's is rehearsed on a miniature of Qwen3.5. `rocm-rl parity` leaves the images out.
  multimodal_keys:
    - >-
      The field holds one image or a list, also as Hugging Face's `{"bytes", "path"}`. If the prompt
      has no `<image>`, the images go before the user's first text. Without the flag, a prompt with
      `<image>` takes the field `images` or `image`.
    - >-
      A row without the field is text. A training file in which no row has it is refused. A job
      warns if it leaves a field `images` or `image` unread, unless you give `--no-use-images`.
  image_processor_kwargs:
    - >-
      An exported model has them in its processor's config. A PEFT adapter cannot carry them.
  train_vision_tower:
    - >-
      The tower includes its projector, and takes the same learning rate. A checkpoint resumes only
      with the same choice.
  label_key:
    - >-
      It holds text, a number, or a list of right answers. With your own reward function it may hold
      anything. `NaN` and a spreadsheet's errors, such as `#N/A`, are empty labels. So are `NA`,
      `N/A` and `NULL` in a table. With a built-in reward, a row with an empty label is skipped and
      counted.
  apply_chat_template:
    - >-
      Without it, a prompt gets the tokenizer's BOS, unlike in Miles and slime. A prompt that is
      rendered already gets no second BOS and no second template.
    - >-
      If the template lacks the role, `tool` and `observation` stand in for each other, and `system`
      for `developer`. If it has no place for tools, their schemas, calls and results are written as
      text, in Qwen's form. Any other lost part is an error. Only the reasoning of a prompt's
      earlier turns is left to the template, as on a server, with a warning.
  use_streaming_dataset:
    - Only the offsets of a plain JSONL file stay in memory. Other formats are loaded in full.
  num_epoch:
    - >-
      Every row is trained this many times. In RL the last rollout is filled up from the next epoch,
      and in SFT it is smaller.
  rollout_batch_size:
    - A rollout or an evaluation set may have up to 262,144 samples.
  rollout_max_prompt_len:
    - >-
      A prompt that is longer than this, or than the model's context, is skipped and counted. It is
      never truncated. Without this flag, the plan assumes prompts of 512 tokens.
  rollout_max_context_len:
    - >-
      In SFT, a longer conversation is skipped and counted. Memory is planned for this length, or
      for 2,048 tokens without it, although longer rows are then still trained.
    - >-
      For episodes the default is 4,096 + turns x (response limit + 1,024), up to the model's
      context. Turns is `--max-turns`, or 16. The plan assumes that episodes fill it.
  rollout_temperature:
    - >-
      Each token is scored at the temperature that sampled it, and a greedy one at 1. Top-p and
      top-k do not change the log-probs: the gradient is that of the whole distribution, at the
      tokens that were sampled from its head.
  rollout_stop:
    - >-
      The stop text or token stays in the response. Our engines run without a tokenizer, so a
      response is then requested in chunks, of 64 tokens or a quarter of its length if that is more,
      and cut at the token that completes a stop text.
  dynamic_sampling_filter_path:
    - >-
      If one rollout rejects ten times as many groups as it generates at once, rejected groups fill
      the batch, with a warning.
  over_sampling_batch_size:
    - >-
      In a synchronous loop, groups are taken in the order in which they were drawn, since the first
      to finish are the short ones. Prompts that were not needed go back to the queue.
    - >-
      Under `--partial-rollout` it is twice `--rollout-batch-size`. With `in_place` pausing and a
      response limit of 4,096 tokens or more, the plan takes three times, unless the KV pool,
      `--sglang-server-concurrency` or a `--max-staleness` below 3 leaves no room.
  max_failure_rate:
    - >-
      Groups that the dynamic filter drops count too. If every sample of a rollout or an evaluation
      fails, the job saves and stops at once. With a rate of 1, an evaluation does not stop it.
    - >-
      In an evaluation a failed sample scores as a wrong answer, in pass@k too. That is -1 for
      `dapo`'s score and 0 for the other rules. For your own function, judge or environment it is 0,
      or the lowest reward in that evaluation if that is negative.
  tools:
    - >-
      A failed call is counted in `rollout/tool_errors`, and the model gets a message that says why.
      A call fails if it is malformed, names no known tool or has wrong arguments. It also fails if
      the tool raises, exceeds `--step-timeout` or returns over 1,048,576 characters; these are also
      shown as warnings.
    - A turn's calls run in order, up to 64 of them. Calls inside the model's thinking are ignored.
    - >-
      An MCP server's command is split as a shell would split it, and may start with `NAME=value`.
      No shell runs it. A URL uses streamable HTTP, or SSE if it ends in `/sse`, and
      `USER:PASSWORD@` in it is sent as basic authentication. Secrets in either are hidden in what a
      run stores. `ps` still shows them, so prefer an exported variable for a command's key.
    - >-
      A server has 120 seconds to start. Its tools are listed once, before any engine starts, so a
      command is started twice. A dry run contacts it only to plan a rehearsal. A resume warns if
      its tools have changed.
    - >-
      After a call breaks or times out, a server that does not answer within 10 seconds is given
      up, and the next call restarts or reconnects it. Lost calls get an error and are not
      repeated. The warning quotes the end of a command's standard error.
  tool_call_parser:
    - >-
      The chat template picks SGLang's `qwen`, `qwen3_coder`, `glm`, `glm47` or `llama3` parser.
      If the template does not support tools, they are described in the system message.
  env:
    - >-
      In Python, `env=` also takes an instance, which is copied for each episode, or a function that
      returns one. Instances are created on the event loop, so do slow work in `reset`. A row needs
      no prompt or label, and its values from CSV and TSV are text. `step` never gets calls to the
      functions of `--tools`.
    - >-
      With an OpenEnv server, each episode is one session on its WebSocket, where a message may have
      up to 4 MiB. The row's `reset` field holds the arguments for the reset, and the row's prompt
      is put before the first observation. If an action needs only one text field, the model's text
      is sent in it. Otherwise the model is asked for JSON.
    - >-
      If an `MCPEnvironment`'s actions are tool calls, each call is a step, which may earn a reward
      or end the episode, and a turn without a call ends it too. If it has other actions, calls earn
      nothing and other turns are sent as actions. A first observation that has only metadata is
      shown if the row has no prompt. A rehearsal calls the first tool, if the server is up when the
      job is planned.
  admit_episodes:
    - >-
      An episode that waits for a tool counts too, and a prompt that episodes share counts once.
      The oldest episodes go first, and the others wait between turns. An engine with little to do
      takes a turn in any case, and no turn waits over 300 s. `perf/prefilled_tokens` counts the
      tokens that were not cached, since the start.
    - >-
      It needs SGLang's prefix cache. It is off with DP attention, with a hierarchical cache and in
      a deterministic job. A plug-in's requests count only if they go through its `post` helper.
  max_concurrent_episodes:
    - >-
      OpenEnv servers accept one session by default. With `--partial-rollout` or `--fully-async`, an
      evaluation opens this many sessions in addition.
  custom_agent_function_path:
    - >-
      `base_url` serves `chat/completions`, `responses`, `messages`, `messages/count_tokens` and
      `models`, with or without `/v1`. It honours tools, `tool_choice`, JSON schemas, token limits,
      stop strings, `logprobs`, `previous_response_id` and streaming, though a turn is streamed only
      once it is whole. Other sampling settings come from the job, because the trainer must score
      with the same ones.
    - >-
      A tool's arguments are held to its schema only in a turn with a forced call or a JSON schema.
      That needs one of the five parsers that a chat template can pick. A forced token's `logprob`
      is the one under the grammar's mask. XGrammar ignores some keywords, such as `multipleOf`.
    - >-
      Status 400 is returned for `n` above 1, an image that is no data URL, a provider's built-in tools, Responses'
      `conversation`, Anthropic's prefilled turns, and a turn past a limit. A request may have up to
      32 MiB, and any episode up to 1,024 samples.
    - >-
      A history still continues its sample if the client drops the thinking or re-serialises a tool
      call's JSON. The samples of an episode share one reward and one denominator in the loss. The
      reward function gets the sample that holds the last reply.
  custom_generate_function_path:
    - >-
      The function also gets `evaluation=` if it declares that. `/generate` accepts `input_ids` or
      `text` for one sequence, and only the `sampling_params` keys that the function was given.
      Other keys, prompt log-probs, images and streaming get status 400. `post` does not retry after
      a 4xx status, except 408 and 429.
    - >-
      A sample marked `ABORTED` is not trained. One marked `FAILED` is, as in Miles and slime.
      Several samples from one call count as one episode in their group. If their rewards differ,
      each gets the mean, with a warning.
    - >-
      If a plug-in re-encodes the response's text, each turn is masked from its first changed token
      on, with a warning. If the prompt was sent as `text`, only its text has to match, except with
      routing replay. Built-in rules read the last run of ones in the `loss_mask`.
    - >-
      One call of a plug-in may wait for others, so `--step-timeout` counts only time in which no
      episode is generating. `--max-turns` does not apply.
    - >-
      These paths under `miles.rollout` or `slime.rollout` select a built-in feature instead.
      `generate_hub.multi_turn.generate` selects the tool loop, with `--generate-tool-specs-path`,
      `--generate-execute-tool-function-path`, `--generate-tool-call-parser` and
      `--generate-max-turns`. `generate_hub.agentic_tool_call.generate` selects the agent endpoint,
      with `--custom-agent-function-path` and `--max-seq-len`. `sglang_rollout.generate` and
      `generate_hub.single_turn.generate` select the default generation.
  rollout_function_path:
    - >-
      For an evaluation it returns `{name: {"rewards": ...}}`, where `None` or NaN scores as wrong.
      It does not work with `--partial-rollout` or `--fully-async`.
    - >-
      These paths under `miles.rollout` or `slime.rollout` select a built-in feature instead:
      `fully_async_rollout.generate_rollout_fully_async` is `--fully-async`,
      `sft_rollout.generate_rollout` is SFT, and `sglang_rollout.generate_rollout` is the default.
  custom_reward_post_process_path:
    - >-
      The normalised rewards take the place of the built-in algorithm's group normalisation.
      `--kl-coef` and REINFORCE++'s returns still apply. The list includes failed samples, so that
      groups keep their size.
  custom_config_path:
    - >-
      The file may have up to 256 KiB and 100,000 values. A key that is the name of a Miles or slime
      flag sets that flag. A repeated key is an error. So is one that nothing can read: a misspelt
      flag, or any other key in a job with no code of yours.
  rm_type:
    - >-
      `math` reads boxes that are listed or offered as alternatives, as in
      `x_1 = \boxed{3} or x_2 = \boxed{7}`, as one answer. `gpqa` takes the last letter that is
      stated as the answer, or else the only one that stands alone. Its label may also be the text
      or zero-based index of one of `metadata.choices`.
    - >-
      Numbers are compared exactly, at any size. `1 000`, `1{,}000`, `1e3`, `3 1/4`,
      `0.\overline{3}`, `two thirds` and `2^{10}` are numbers. A value with no exact decimal form
      may be rounded to six digits or more, on either side: `1.41421` matches `\sqrt2`, and `1.414`
      does not. A label may be a printed float, such as `0.30000000000000004`.
    - >-
      An operation may be left unevaluated only if the label leaves that kind too. `\sqrt{8}`
      matches `2\sqrt2`, and `(x+1)^2` matches `x^2+2x+1`. `6 \times 7`, `\sqrt{16}` and `5!` match
      no number, but `6 \times 7 = 42` does.
    - >-
      Units are compared if both sides have one, and a multiplier always counts. `0.05 m` matches
      `5 cm`, `45°` matches `45`, and `50%` matches `50` and `0.5`. `5 million` does not match `5`.
      Words, and numbers in other bases, are compared as text.
    - >-
      A variable's name, a lead-in or a choice's letter may come first, as in `x = 3`,
      `The total is 17` and `(B) 12`. `not 17`, `17 or more` and `41 or 42` are wrong. Order is
      ignored in lists and sets, but not in tuples, intervals and matrices. `x > 2` matches
      `(2, \infty)`. Equations and ratios may be scaled, so `6:8` matches `3:4`.
    - >-
      Expressions are compared at fixed random points, to 80 digits. An answer that cannot be
      parsed, or is longer than 1,000 characters, must equal the label as text. No answer is run as
      code, and none takes long to grade.
  custom_rm_path:
    - >-
      Ordinary functions run in up to 32 threads. One that raises, calls `sys.exit()` or returns no
      finite number is tried again after 0.5 and 2 seconds. One that takes longer than
      `--phase-timeout` makes the job save and stop.
    - >-
      A reward function or filter gets the `Sample` of Miles and slime if a plug-in generates the
      samples, or if its code imports either package, directly or through your other modules. In
      the second case, annotating the parameter as `rocm_rl.Sample` keeps ours. In their `Sample`,
      `label` keeps its type from the data. With `--apply-chat-template`, `prompt` is the rendered
      text, except for a `reward=` in Python.
  rm_url:
    - >-
      The reply may have up to 1 MiB. A call is retried after a lost connection, a 300-second
      timeout, or status 408, 429 or 5xx. It gets ten attempts, with waits of up to 30 seconds. If
      all fail, or on any other error, the sample fails. A teacher that fails stops the run.
  eval_config:
    - >-
      A set may have `name`, `path`, `rm_type`, `n_samples_per_eval_prompt`, `max_response_len`,
      `input_key`, `label_key`, `tool_key`, `metadata_key`, `metadata_overrides`, `temperature`,
      `top_p`, `top_k`, `stop` and `stop_token_ids`. A repeated, unknown or misplaced key is an
      error. `--custom-rm-path` overrides a set's `rm_type`, as in Miles.
  kl_coef:
    - >-
      It applies after a group's rewards are normalised. REINFORCE++ applies it to each token and
      whitens it with the rewards, unless they are all equal. PPO subtracts it from each token's
      reward, before GAE.
  kl_loss_type:
    - >-
      `k1` and `k2` give the gradient of KL(policy, reference), and `k3` and `low_var_kl` that of
      KL(reference, policy). With `--use-unbiased-kl`, all four give the first.
  use_tis:
    - >-
      It is on by default under `--async`, `--fully-async`, `--partial-rollout`,
      `--rollout-function-path`, `--load-debug-rollout-data`, FP8 rollouts and a quantised
      `--sglang-kv-cache-dtype`, unless you name another correction or have your own `loss`.
  custom_tis_function_path:
    - >-
      Any dotted path that ends in `icepop_function` or `compute_mis_weights_with_cp` selects the
      built-in one. MIS can also read its settings from `--custom-config-path`. It logs
      `rollout/mis_weight` and `rollout/mis_rejected`. A rejected token still counts in the
      denominator of the loss.
    - >-
      Your own function gets the keyword arguments `args`, `pg_loss`, `train_log_probs`,
      `rollout_log_probs`, `loss_masks` and `response_lengths`. It returns the per-token loss, the
      masks, and a dictionary of metrics. It sees whole responses, even under context parallelism.
  use_rollout_logprobs:
    - >-
      `train/ppo_kl`, `train/ois` and `train/ess_ratio` then take the engine as the old policy.
      `train/ppo_kl_to_trainer` is the KL to the trainer's old log-probs, which `--ci-test` checks.
  pg_loss_divisor:
    - A `--custom-pg-loss-reducer-function-path` that names Miles' Dr.GRPO reducer sets it too.
  score_first:
    - >-
      Without this flag or `--ci-test`, the trainer takes two shortcuts that change no gradient. A
      rollout that is trained in one step gets no separate log-prob pass. And if the policy loss is
      the only loss, a sample with an advantage of 0 gets no backward pass. It still gets a forward
      pass, so every metric covers all samples.
  use_rollout_routing_replay:
    - The reference model and an MTP layer still choose their own experts.
  opd_kl_coef:
    - >-
      Student and teacher are compared at temperature 1, so both kinds of teacher give the same
      result. The difference is divided by the sampling temperature, which gives the gradient of the
      reverse KL at that temperature. That costs one more forward pass, unless it is 1.
  opd_log_prob_top_k:
    - >-
      It needs a served teacher and single turns. `--opd-reward-weight-mode student_p` takes the
      reverse KL and `teacher_p` the forward KL, with all other tokens counted as one. `none` takes
      half the mean squared difference of the K log-probs. The loss is logged as `train/opd_loss`.
  lambd:
    - >-
      GAE runs over an episode's trained tokens, so a tool's output adds no decay. An episode of
      several samples is one trajectory, in the order in which they end. Its raw reward is on the
      last trained token, and the value after that token is 0, even if it was truncated. A token
      that a grammar rejected is a trajectory by itself, with its episode's reward.
    - >-
      `--normalize-advantages` whitens the advantages after the critic's targets are formed.
      `rollout/explained_variance` compares the values with those targets, before the critic trains
      on them. It is left out if all targets are equal.
  value_clip:
    - >-
      The value loss is the larger squared error of the value and of its clipped form, averaged as
      the policy loss is. verl halves it. `metrics.jsonl` has a `critic/` line for each step.
  critic_lr:
    - >-
      The critic takes the other optimizer flags from the actor. With `--lora-rank` it trains its own
      adapters and its head. On Megatron those share the actor's frozen weights. It replays no routing.
    - >-
      The critic steps before the actor. If the actor's first step of a rollout fails, the job saves
      the earlier rollouts, with a critic that is one step ahead.
    - >-
      Its head starts with a standard deviation of 1 over the hidden size, so its first values are
      near 0. Miles' 0.02 needs a longer warm-up.
  num_critic_only_steps:
    - >-
      It counts rollouts from the job's beginning, also after a resume. The actor's learning-rate
      schedule begins after them.
  critic_load:
    - >-
      Only the critic's weights are taken. A job that resumes from `--load` continues its own critic,
      and a checkpoint without one cannot resume under PPO. The flag may name the folder of
      `--load` or `--critic-save` while that holds no checkpoint yet.
  target_modules:
    - >-
      Names are separated by commas or spaces, and `*` is a wildcard. The embedding, the output
      head, MoE routers and the MTP layer get no adapter. Nor do GatedDeltaNet's `in_proj_a` and
      `in_proj_b`, because SGLang could not apply one there.
  lora_adapter_path:
    - >-
      A PEFT folder with DoRA, `rank_pattern`, `alpha_pattern`, `modules_to_save`, a trained bias,
      or an initialisation that changes the base weights (such as PiSSA) is refused. Merge it with
      PEFT, and use the merged model.
  optimizer_cpu_offload:
    - >-
      The state is in pinned host memory. Unlike in Megatron, the step runs on the GPU, through
      which the state passes in pieces. Memory can then peak at the start, when Megatron holds the
      weights twice beside the gradients.
  use_precision_aware_optimizer:
    - >-
      16-bit state is rounded stochastically, so it follows fp32 on average, and a resume stays
      exact. Below a learning rate of 1e-5, that rounding makes fp16 master weights noisy, and the
      plan warns. Checkpoints store 16-bit moments in 16 bits.
  max_tokens_per_gpu:
    - >-
      On a GPU, unless you give this or `--micro-batch-size`, the plan takes enough tokens that the
      GPU computes for twice as long as the host needs to launch its kernels, and at most 49,152.
      Each pipeline stage gets four micro-batches. The number is halved until it fits, down to one
      sample of full length. This flag and `--use-dynamic-batch-size` each work without the other.
  recompute_granularity:
    - >-
      If the plan chooses the micro-batch and you give no `--recompute-*` flag, it recomputes fully
      where activations would take over a quarter of the GPU, or a fifth of a colocated engine's KV
      pool.
  expert_tensor_parallel_size:
    - On a CPU it cannot exceed the TP size.
  train_backend:
    - >-
      FSDP shards each of the decoder's layers. It computes in --dtype, and keeps master weights and
      gradients in fp32. The model has no dropout. Rank 0 loads the whole model into host memory.
    - >-
      It refuses TP, PP, CP, EP, MTP training, routing replay and 16-bit master weights. One case
      differs: if the plan picks FSDP for a command of Miles that describes its model to Megatron,
      with --num-layers, it leaves that command's parallel sizes out, and says so.
    - >-
      On a GPU, torch.compile fuses the layers of a dense model that packs. --disable-jit-fuser turns
      that off, as do --ci-test and the ROCm workaround `dynamo-fused-cross-entropy`. A layer with
      soft-capping, sinks or a window shorter than its samples runs a slower attention in plain torch.
    - >-
      LoRA needs the peft package. Each linear layer of the decoder can have an adapter, under
      transformers' name, but stacked experts cannot. Engines get the merged weights, which are
      rounded stochastically so that small changes survive. The self-test trains the whole miniature.
    - >-
      A miniature of a model without a family has one layer of each kind, and no vision tower unless
      that is Qwen's. Its sizes are found by the names of the config's keys. If that fails for a
      model, --skip-self-test still lets it train.
  attention_backend:
    - >-
      The trial offers `auto` on Transformer Engine's layers. It offers `torch` for packed bf16
      input without context parallelism or attention dropout, and `triton` for the same with heads
      of 64 or 128. `sdpa`, one call a sequence, is offered where `torch` is not, and is the last
      resort. `local` leaves Transformer Engine out of the trial. `flash` is dropped if flash-attn
      is not installed.
    - >-
      A trial compares the output and every gradient with plain torch in fp32. A kernel also loses
      if it takes over 1 GiB more than the plan allows. Each candidate has a process of its own and
      120 s. Times within 2% are a tie, which Transformer Engine wins.
    - >-
      The sizes are one rank's heads and experts, and its largest micro-batch. Attention is timed
      within a whole layer, so shared prompts count. The communication of context parallelism is not
      timed. A resume keeps its checkpoint's kernels, if they pass the check. `--deterministic-mode`
      takes the first candidate that is correct and repeats bit for bit.
  moe_token_dispatcher_type:
    - >-
      `flex` uses DeepEP where it is installed. Elsewhere the plan says that it uses all-to-all,
      which gives the same result. No token is ever dropped.
  share_prompts:
    - >-
      It applies to Llama, Qwen2, Qwen3, Qwen3-MoE and MiMo, with packed sequences. On a GPU it needs
      our Triton attention kernel. It stays off under context parallelism, dropout, selective
      recomputation and `--use-rollout-routing-replay`, and in a micro-batch where it would save
      under a tenth of the tokens or leave over 65,536.
    - >-
      Samples are not regrouped for it, so a group that is spread over ranks or micro-batches gains
      less. `perf/actor_train_tflops` still counts every sample's prompt.
  update_weight_buffer_size:
    - >-
      The plan takes just under 2 GiB where 8 GiB are spare, and 512 MiB elsewhere. ROCm's dma-buf
      IPC has hung on larger buffers (rocm-systems pull request 1945).
  offload_train:
    - >-
      Without an offload flag, the plan keeps both roles resident if that leaves 5% of the GPU free
      at the same micro-batch. The KV pool must also hold a rollout whose responses are at 40% of
      their limit, and what SGLang reserves to start them all. If most of your responses reach the
      limit, `--offload-train` gives a larger pool. Suites and launchers keep offloading.
  train_during_rollout:
    - >-
      It is refused where a group's gradient depends on the other groups: with several optimizer
      steps in a rollout, PPO's critic, `--normalize-advantages`, `--tis-batch-normalize`,
      `--custom-reward-post-process-path`, or an algorithm with its own `advantages` or
      `token_weights`. It is also refused with dropout, in a deterministic job, in the other loops,
      with `--rollout-function-path` or a served teacher, and if a role is offloaded.
    - >-
      It is allowed, but not the default, with `--colocate`, on a CPU, with `--engine transformers`,
      and with your own loss or TIS function.
  pause_generation_mode:
    - >-
      The plan chooses `in_place` only for single turns, and not if you give `--balance-engines` or
      `--sglang-watchdog-timeout`. Suites and launchers keep `abort`.
    - >-
      If you give `in_place`, a colocated job needs `--no-offload-rollout`, since the KV cache must
      stay on the GPU. All tokens of a response are labelled with the weight version that it began
      under, so the staleness metrics overstate its age.
    - >-
      A checkpoint lacks the tokens of frozen requests, and an engine's crash loses them. Under
      `--partial-rollout` a request may be a whole group. Those responses are generated again.
      SGLang's own watchdog is off, since it would take the pause for a hang, but `--phase-timeout`
      applies. An evaluation still aborts the running requests.
  phase_timeout:
    - >-
      Progress means a micro-batch, a collective, a finished request, a batch in SGLang's log, or
      checkpoint bytes read or written. Each actor records it in `logs/NAME.progress` every second.
  balance_engines:
    - >-
      When an engine is idle, the busiest one is interrupted, and its responses are shared out. A
      response moves only if it has run for 2 s, and its limit leaves enough tokens to pay for the
      prefill. Stop strings cut a response into shorter requests, of which fewer qualify. Moves need
      SGLang 0.5.17 or 1.0.1, and `perf/moved_responses` counts them since the start. The start
      order applies to whole rollouts without a filter, from the second epoch after a launch.
    - >-
      It is off with `--engine transformers`, `--deterministic-mode`, SGLang's deterministic
      inference, routing replay and `--pause-generation-mode in_place`.
  fast_engine:
    - >-
      It is on by default on a GPU with SGLang 0.5.17 or 1.0.1, except with `--opd-log-prob-top-k`
      and `--sglang-enable-deterministic-inference`. It draws other random numbers than SGLang's
      sampler, so a seed gives other samples without it.
    - >-
      Its sampler serves requests without top-k, top-p or a seed. Its decode attention needs
      `--sglang-attention-backend triton`, bf16, and a KV cache in bf16 or in FP8 without scales.
      Its shorter bookkeeping needs SGLang 0.5.17, without a draft, routing replay or
      `--sglang-enable-metrics`. It also returns log-probs and tokens as two plain lists, keeps the
      IPC buffer of weight updates mapped, and loads experts by repeating the first load's copies.
    - >-
      As an engine starts, its sampler, decode attention and fused decode step each have a short
      trial against SGLang's own code. One that gives other results or fails stays off, with a
      warning. One that is no faster stays off too, as the engine's log shows.
  save:
    - >-
      A checkpoint holds the weights, optimizer state, data position, unfinished groups and random
      state. It becomes the latest only once it is completely on disk. Checkpoints in the folder
      that the job did not resume from move to `earlier/N` at the first save, unless you give
      `--overwrite-checkpoints`.
    - >-
      If a `--run-dir` is used again, the earlier run's checkpoints move to `earlier/N/checkpoints`,
      unless the new job resumes them. A rehearsal saves only with `--save`, `--save-hf`, `--load` or
      one of the two intervals, or when it is stopped or fails.
  save_minutes:
    - >-
      A timed checkpoint stays until the next save. It does not count toward
      `--max-actor-ckpt-to-keep`, unless that is 1 or there is no `--save-interval`.
  save_hf:
    - >-
      It exports at every save but the timed ones. Without `{rollout_id}`, each export replaces the
      job's previous one. Another job's export moves to `NAME.earlier-N`. A LoRA job writes the
      merged model, with the PEFT folder in its `adapter/`.
  load:
    - >-
      It also takes a run folder, or its `earlier/N`. A damaged checkpoint is an error. So is one
      whose pickles refer to a class that our own checkpoints never use. The adapter flags must
      match the checkpoint's. After `--ckpt-step`, the first save moves the later iterations to
      `earlier/N`.
    - >-
      With the same prompts, the job goes on with the rows that it has not trained, whatever the new
      batch size or order. With different prompts it starts at the first, and counts `--num-epoch`
      from there. Checkpoints from release 01371fa do not store their flags, and always continue at
      the saved position.
    - >-
      A streaming loop's unfinished groups are continued. A group restarts from its prompt instead
      if it consists of episodes, if it could not be trained within the new staleness limit, or if
      the new job has other data or group sizes or does not stream. Samples whose reward failed are
      graded again, and so are all saved groups if the reward or the labels have changed.
  allow_changed_weights:
    - >-
      A checkpoint has fingerprints of the weights that it needs and does not hold: an adapter's
      base, untrained vision and MTP tensors, the reference model and a teacher. A fingerprint
      covers up to 67 million values, taken from every tensor.
  ci_test:
    - >-
      `ppo_kl` and `pg_clipfrac` must be below 1e-9 and 1e-10 in each rollout's first step. With
      latent attention only `ppo_kl` is checked, against 1e-8. `initial_kl_loss`, the KL loss of
      step 0, must be below 1e-9. `--ci-disable-kl-checker` turns these off.
    - >-
      `log_probs_vs_reference`: before training, the mean log-probs of policy and reference differ
      by less than 1e-8, or 5e-3 with routing replay. `log_probs_vs_engine`: those of trainer and
      engine differ by less than 0.03. `entropy_floor` and `entropy_ceiling`: the mean entropy is
      above 0 and, with `--use-rollout-entropy`, below 0.7. `--ci-disable-logprobs-checker` turns
      these off.
    - >-
      `log_prob_gap` and `log_prob_gap_after_push`: in a rehearsal, the gap on samples from the
      current weights is below 1e-3 in fp32, or 0.02 in bf16, where that same flag turns it off. At
      full scale it is only reported.
    - >-
      `mtp_loss` must be below 1. `mtp_gradient` and `mtp_only_gradient`: with responses of at most
      128 tokens, the MTP layer has a gradient, and if every group's rewards are tied, all other
      gradients are exactly 0.
    - >-
      `weight_update_equal`: the first weight update restores scrambled weights on every rank.
      `weight_version`: every engine labels its samples with the latest version. `draft_updated`:
      every engine's EAGLE draft changes after training. `routing_replay`: the share of tokens that
      are routed differently from the engine is at most `--ci-routing-threshold`.
    - >-
      `sampled_tokens`: every token that an episode marks for training was really sampled.
      `model_hash`, with `--ci-save-model-hash` and `--ci-check-model-hash`: the loaded weights and
      optimizer state have the saved hashes, under any parallelism. `eval_metric`, with
      `--ci-metric-checker-key` and `--ci-metric-checker-threshold`: at least one evaluation reaches
      the threshold. `eval_weight_version`, with `--eval-num-gpus`: all of an evaluation's samples
      come from the weights that it reports.
    - >-
      A rehearsal that grades its sums with a maths rule must also have a nonzero gradient, and some
      groups whose rewards differ. MiMo's suite needs no such groups, because its responses are cut
      off before `</think>`. A resumed miniature needs a gradient only if some rewards differ.
  ci_disable_weight_update_checker:
    - >-
      It turns off `weight_update_equal` and `push_verified`. Speculative decoding with a separate
      draft model turns `push_verified` off too.
  plant_fault:
    - >-
      The checks catch `skip-push`, `undetached-mtp`, `swapped-mtp-halves`, `missing-adapter` and
      `re-encoded-turns`. The self-test names `greedy-eagle`, `experts-scaled-twice`, `stale-router`,
      `double-counted-gradient`, `shifted-values` and, on gfx942 or a CPU, `fp8-cast-by-value`.
      `rocm-rl parity` names `engine-rope`, `trainer-epsilon`,
      `stale-tensor`, `no-temperature`, `swapped-gate-up`, `perturbed-router` and `engine-greedy`.
  save_samples:
    - >-
      Rollout N goes to `samples/N.jsonl`, and an evaluation to `samples/eval-NAME-N.jsonl`. The
      evaluations before and after rollout 0 share a file; `weight_versions` tells them apart.
    - >-
      Each line has `prompt`, `response`, `label`, `reward`, `status`, `group_index`, `tokens`,
      `loss_mask`, `rollout_log_probs` and `weight_versions`. A sample from an episode also has
      `messages`, `last_turn`, `episode`, and an `index` that all samples of that episode share. A
      failed sample has `failure`. The fields of a reward dictionary are included too, with the
      prefix `reward_` if their name is taken.
  use_wandb:
    - >-
      A resume continues its checkpoint's W&B run. To branch off into a new one, change
      `--wandb-project`, `--wandb-team` or `--wandb-group`, or set `WANDB_RUN_ID`. W&B keeps the
      steps that a crashed job logged after its last checkpoint, so those appear twice. Offline,
      each launch writes its own folder under the run's `wandb/`, with the same run id.
  dump_details:
    - >-
      Rollouts and evaluations go to `rollout_data/`, as tensors and plain values. Log-probs,
      advantages and token weights go to `train_data/`.
  load_debug_rollout_data:
    - >-
      They are trained as if the starting weights had sampled them. No engine starts, and nothing is
      evaluated.

commands:
  train:
    - >-
      The exit status is 0 for a pass, 1 for a failure, 2 for wrong usage or input, and 128 plus the
      number of a signal that stopped the job.
    - >-
      `--config FILE` reads flags from YAML, as it does for the launchers, `demo`, `plan`, `parity`,
      `suite`, `data` and `grade`. A later file overrides an earlier one. A key may have dashes or
      underscores. A switch takes `true` or `false`, several values are a list, JSON is a mapping,
      and `null` leaves the flag out. A relative path starts in the working folder; an input that
      is not there is looked for beside the file. `~`, `${NAME}` and `${oc.env:NAME,default}` are
      filled in, except in prompt prefixes and stop strings. `$${NAME}` is plain text.
    - >-
      A training run's `config.yaml` holds the flags that it was given, with absolute paths. The
      plan's choices are not among them, and are made again. A secret, or a variable that may be
      one, becomes `${NAME}`. A Python object or a folder of dumps becomes `???`. Running the file
      is refused until the environment or a flag supplies each. The new run saves in its own folder,
      and drops a `--load` by which the first run resumed itself. If your own `config.yaml` is in
      the run folder, the run writes `config.resolved.yaml`.
    - >-
      The plan sets `--sglang-mem-fraction-static` to what the trainer and the logits leave, up to
      0.85, or 0.7 when colocated. With AITER's attention and a context over 8,192 tokens, SGLang
      gives 15% of that share to a workspace. It sets `--sglang-max-running-requests` to a whole
      rollout; SGLang puts some back if its KV pool fills. With routing replay, GatedDeltaNet or
      `--sglang-max-total-tokens`, only as many run as fit at full length.
    - >-
      With `--sglang-speculative-algorithm EAGLE` and no length, the MTP layer drafts 3 tokens. It
      drafts 1 from 32 requests on, or while few are accepted, and `rollout/spec_accept_rate` then
      reads too low. The length is fixed with LoRA, GatedDeltaNet, routing replay, deterministic
      inference, or an SGLang other than 0.5.17 and 1.0.1.
    - >-
      SGLang flags under which the engine would sample from another policy are refused, such as
      `--sglang-quantization awq`, `--sglang-json-model-override-args` and
      `--sglang-preferred-sampling-params`. `--sglang-config` may describe only the trained model,
      with the same number of GPUs for every engine. In `--resource`, `reference` and `actor_fwd`
      share the trainer's GPUs and parallelism.
    - >-
      The plan warns if GRPO has one sample a prompt, if top-k is 1, if top-p or the temperature is
      below 0.05, or if the learning rate is below 1e-9 or above 1e-3 (1e-2 with LoRA). Reading the
      data warns if all labels are empty, if the rule cannot grade a fifth of them, or if the chat
      template is not applied and "base" is not in the model's name.
    - >-
      A run warns if all samples within every group of the first rollout are identical. Within five
      rollouts, or after 32 groups, it warns if rewards are equal within every group, if over 90% of
      responses have no answer in the rule's format, or if over half are truncated (over 97%, if
      rewards differ within most groups). Truncation is no fault if truncated responses pass, with a
      reward of 1 or more: most of them while some groups have mixed rewards, or any of them while
      most groups do.
    - >-
      Later it warns if the gradient norm exceeds 20 times its median, if the mean reward falls
      halfway to the lowest seen and by more than four standard errors, or if entropy falls below
      both 0.05 and a twentieth of its starting value. Low entropy is no fault if 80% of the last
      three rollouts' samples pass. If rewards go above 1, the pass rate must also have started
      below 80%.
    - >-
      At full scale, the log-prob gap is high above 0.03 for a dense model, 0.08 for an MoE model,
      or 1e-3 in fp32. In bf16 it must also exceed twice the model's own rounding error, which the
      trainer measures by scoring up to 32 samples again with noise in the last bit of their
      embeddings. The limit is 0.03 higher if all tokens are stale. The gap is growing if its mean
      over the last five rollouts exceeds both twice that of the first five, and a third of the
      limit. These limits are our judgement.
    - >-
      With FP8 weights or an FP8 KV cache, a gap is high only if it exceeds both 0.12 (0.32 for an
      MoE model) and 12 times the model's own rounding error. A cache in e5m2 doubles both limits.
    - >-
      A run refuses a `--run-dir` if it would overwrite a file that no earlier run wrote. The same
      rule protects debug dumps, `junit.xml`, `report -o`, and `latest_checkpointed_iteration.txt`.
  plan:
    - >-
      `--target` is `mi300x`, `mi325x`, `mi350x`, `mi355x`, `h100`, `h200` or `cpu`. A count that is a
      multiple of 8, as in `mi355x:32`, is so many GPUs in nodes of eight. An AMD target is
      assumed to have the versions and environment variables of our Docker image. The configs of
      the suites' models ship with the package, and a model's path that does not exist on this
      machine is matched to them by its last component. Where a model's parameters cannot be
      counted, `model.parameters` is null.
    - >-
      Your own flag, or a `NAME=value` before the command, overrides a workaround, with a warning. A
      variable that is only inherited does not. A Miles, slime or SGLang command is printed with the
      corrections appended, and its unknown flags untouched.
    - >-
      GPU memory includes 3 GiB of runtime overhead for each process. A plain server is assumed to
      hold 256 requests of 4,608 tokens. The plan warns if `--sglang-max-total-tokens` leaves too
      small a KV pool, but counts all of `--sglang-mem-fraction-static` as used. It lowers a suite's
      fraction if the trainer needs the room.
    - >-
      `needs.disk_bytes` covers the download (`needs.download_bytes`) and the checkpoints at their
      peak, when a new one is complete and the old one is not yet deleted. `needs.host_bytes` covers
      the processes, what they offload, and the copy that is made while saving.
  doctor:
    - >-
      The probe `all_gather_object` runs the collective that has deadlocked in RCCL, on every free
      GPU or on two gloo ranks. `biased_wgrad` runs Transformer Engine's fused weight gradient with
      a bias. `graph_capture` captures an all-reduce while the watchdog thread polls. `fla` compares
      flash-linear-attention with plain torch. `ipc` writes to a tensor from a second process.
  diagnose:
    - >-
      An error is not fatal if training steps, served batches or a successful end follow it; after a
      NaN the steps must be finite. Retries are an error only if they never succeeded. A timeout,
      kill, closed connection or dead child is the cause only if no process logged an error of its
      own. Of chained exceptions the first is the cause, unless it is a bare failed lookup that a
      later one explains.
    - >-
      A known fault is named only if its message is unique to it, or if its stack frames or settings
      appear as well. A log is read once, in constant memory: 256 MiB took 9 s on one core.
    - >-
      The categories are `out-of-memory`, `disk-full`, `shared-memory-full`, `resource-limit`,
      `port-in-use`, `gpu-hang`, `gpu-fault`, `gpu-error`, `hardware-error`, `no-gpu`,
      `kernel-unsupported`, `collective-timeout`, `collective-error`, `engine-hang`, `hang`,
      `connection-error`, `native-crash`, `process-died`, `time-limit`, `interrupted`, `exception`,
      `broken-install`, `file-error`, `bad-input`, `not-finite`, `weight-update-failed`,
      `failed-check`, `other` and `inconclusive`.
  patch:
    - >-
      It adds the newer patches to files that an earlier release has patched. Source code that it
      does not recognise is left untouched, and the exit status is then 1. Releases of SGLang before
      0.5.17 get only the rope patch.
  suite:
    - >-
      `MILES_TEST_ENABLE_EVAL` (default 1) evaluates on AIME before training.
      `MILES_TEST_TIGHT_HOST_MEMORY` (1) gives GLM-4.7-Flash fp16 Adam moments.
      `MILES_TEST_TIGHT_DEVICE_MEMORY` (1) gives GLM-4 2,048 tokens a GPU instead of 4,608.
      `MILES_TEST_USE_DEEPEP` (0) gives GLM-4.7-Flash DeepEP in trainer and engine.
      `MILES_TEST_R3_THRESHOLD` (0.01) is the limit of the check `routing_replay`.
    - >-
      For nightly jobs, `GLM51_MODEL_PATH`, `GLM5_MODEL_PATH`, `GSM8K_NUM_QUESTIONS`,
      `NIGHTLY_INPUT_LENS` and `NIGHTLY_OUTPUT_LENS` override the defaults, and `--sglang-NAME` goes
      to the server. `--plant-fault failing-perf` and `scrambled-weights` inject failures.
  eval:
    - >-
      It prompts as SGLang's few-shot tool does: the first five rows are the examples and are scored
      too, and the answer is the last run of digits. The strict score leaves the examples out, and
      reads the number after `####` with its sign and decimals. Both have 95% Wilson intervals.
    - >-
      A request that fails four times fails the run, and counts in neither score. Answers are
      written to `answers.jsonl` as they arrive, so they survive a crash of the server.
  bench:
    - >-
      Let T be the time until a batch's last request has its first token. Input throughput is
      batch x input / T, output throughput is batch x output / (latency - T), and inter-token
      latency is batch / output throughput. Prompts are new random tokens each time.
    - >-
      Results are kept by GPU, model, server settings and workload, by default under
      `~/.local/state/rocm-rl/history`. A batch size is flagged as slower if its latency exceeds the
      median of the last five unflagged runs both by 5% and by three times the measured noise. That
      is a warning, not a failure.
  parity:
    - >-
      It scrambles the engine's weights, sends it the trainer's, and samples at least 16 responses.
      In bf16, a side is wrong beyond three times the error of transformers itself in bf16.
      transformers runs on one GPU if it fits there in fp32, and else on the CPU. In the JSON it is
      called `referee`.
  report:
    - >-
      An evaluation counts as better or worse if its first and last score are two standard errors
      apart. That is known only for scores between 0 and 1. A held-out loss has no such noise. The
      training reward or loss needs ten points, and three standard errors between the means of its
      first and last tenth.
    - >-
      A resumed run's page shows each step once, and marks the resumes. Its `metrics.jsonl` holds
      only what ran in that folder, and `history.json.gz` what came before. For a checkpoint without
      that file, the runs that saved to its folder are looked for in the run folder, beside it, and
      above the checkpoint folder.
    - >-
      The page shows at most 40,000 characters of a response or an episode. `samples.jsonl` has the
      best and worst response of every rollout's first group.
  export:
    - >-
      The export has the chat template that it was trained with, and its `generation_config.json`
      also stops at the tokens that turns were trained to end in. An adapter needs no base model,
      unless it is merged. Load a model that was written in fp32 in fp32.
  serve:
    - >-
      A checkpoint of a whole model is first exported into the cache, and that copy is removed when
      the server stops. Every request gets the adapter, whatever model it names. The log goes to a
      new folder under `runs/`.
