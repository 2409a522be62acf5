"""Spellings that were written after the rules, and that the rules were not adjusted to.

Keep it so: to fix a miss, move it to test_detector.py, and add a new spelling here.
"""

import shlex

from launchpad.redaction.redactor import Redactor

KEY = "b71Xq0cM4fLw82Rt5Nvd9Hs3"
SECRET_COMMANDS = [
    "--neptune-api-token @@",
    "--comet_key @@",
    "--mlflow-tracking-password=@@",
    "--trainer.logger.init_args.api_key @@",
    "++hub.auth.token=@@",
    "--s3-secret @@",
    "--aws-session-token @@",
    "--sas-token 'sv=2024-01-01&sig=@@'",
    "--storage_options \"{'key': 'id', 'secret': '@@'}\"",
    "--storage-options key=id,secret=@@",
    "--dsn 'host=db user=me password=@@ dbname=x'",
    "--odbc 'Server=db;Uid=me;Pwd=@@;'",
    "--jdbc 'jdbc:mysql://db/x?user=me&password=@@'",
    "--tracking-uri https://me:@@@mlflow.example",
    "--index-url https://__token__:@@@pypi.example/simple",
    "--repo https://oauth2:@@@git.example/a.git",
    "--sentry https://@@@o1.ingest.example/1",
    "--data 'https://storage.example/a?X-Goog-Signature=@@'",
    "--data 'https://api.example/v1?apikey=@@'",
    "-H 'X-API-Key: @@'",
    "-H 'PRIVATE-TOKEN: @@'",
    "--auth me:@@",
    "--credentials @@",
    "--gpg-passphrase @@",
    "--cfg-options 'vis_backends=[dict(type=Wandb,api_key=\"@@\")]'",
    "--gin_param \"Logger.token = '@@'\"",
    "sh -c 'export OPENROUTER_API_KEY=@@; python eval.py'",
    "sh -c 'huggingface-cli login --token @@ && python train.py'",
    "sh -c 'echo @@ | docker login --password-stdin'",
    "env TELEGRAM_BOT_TOKEN=123456:@@ python train.py",
    "CLEARML_API_SECRET_KEY=@@",
    "REDISCLI_AUTH=@@",
    "MYSQL_PWD=@@",
    "RCLONE_CONFIG_R2_SECRET_ACCESS_KEY=@@",
    "NGC_CLI_API_KEY=@@",
    "OTEL_EXPORTER_OTLP_HEADERS=x-team-key=@@",
    "DD_APP_KEY=@@",
    "mysql -u me -p@@",
    "--config '<password>@@</password>'",
    "--wandb @@",
]
ORDINARY_COMMANDS = [
    "--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model /m/llama3_tok_128k_v2.model",
    "--json-keys text title --append-eod --max-tokens-to-oom 12000",
    "--moe-token-dispatcher-type alltoall --moe-token-drop-policy probs",
    "--pooling cls_token --use_cls_token true --token-mixer attention --token_drop 0.1",
    "--modifier_token '<new1>' --token_abstraction TOK --class_token dog",
    "--lang-token en_XX --forced_bos_token ro_RO",
    "--caption_key caption --image_key jpg;png --label-key fine_label",
    "--checkpoint_key teacher --model_key 'model|module' --ema-key state_dict_ema",
    "--key_dim 64 --num_key_value_heads 8 --rope-key-scale 1.0",
    "--secret_size 100 --secret_length 48",
    "--wandb_run_id 3kx9a1bz --run-id 6f1c2b7e-9d34-4a51-8c0e-2f7b5a9d1e63",
    "--rdzv_id 8c0e2f7b5a9d1e636f1c2b7e --sha256 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822c",
    "--data 'pipe:aws s3 cp s3://bucket/shard-{000000..000999}.tar -'",
    "--init-method tcp://10.0.0.1:23456 --proxy http://proxy.example:3128",
    "--prompt 'The secret to good bread is time' --validation_prompt 'a key on a table'",
    "--pass_at_k 10 --n_pass 2 --low-pass 8000 --patch_size 16",
    "--hub_private_repo true --hub_model_id me/model-v2 --push_to_hub",
    "NCCL_IB_PKEY=0x8001 SSH_AUTH_SOCK=/tmp/ssh-Xq0cM4fLw8/agent.4021",
    "data.prompt_key=prompt data.reward_fn_key=data_source actor.max_token_len_per_gpu=24000",
    "--stop_token eos --response_token '### Response:'",
]


def is_changed(arguments):
    return Redactor({}).redact_arguments(arguments) != arguments


def test_recall_on_held_out_spellings():
    missed = [
        command
        for command in SECRET_COMMANDS
        if KEY in str(Redactor({}).redact_arguments(shlex.split(command.replace("@@", KEY, 1))))
    ]
    assert len(missed) <= 4, missed


def test_precision_on_held_out_spellings():
    changed = [command for command in ORDINARY_COMMANDS if is_changed(shlex.split(command))]
    assert len(changed) <= 2, changed
