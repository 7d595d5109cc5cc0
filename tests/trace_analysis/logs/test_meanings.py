"""Names as real trainers and evaluators log them."""

import pytest

from trace_analysis.logs.meanings import meaning_of

NAMES = {
    "loss": "loss, eval_loss, Loss/train, train_loss_step, lm loss validation, train/box_loss, "
    "eval/c4_en-validation/CrossEntropyLoss, eval_time_qa_loss, nll_loss, loss/total, "
    "validation/epoch_loss, eval/downstream_ce_loss/hellaswag_ce_loss, val_cross_entropy, "
    "val_binary_crossentropy",
    "perplexity": "lambada_openai/ppl, wikitext/word_perplexity, train/Perplexity",
    "error": "wikitext/bits_per_byte, eval/downstream_bpb/piqa_val_rc_5shot_bpb, eval_wer, "
    "top1_error",
    "accuracy": "hendrycksTest-us_foreign_policy/acc_norm, mean_token_accuracy, val_acc1, "
    "rewards/accuracies, eval/downstream/arc_easy_val_rc_5shot_len_norm, time_qa/exact_match, "
    "eval_memory_accuracy",
    "reward": "reward, rollout/ep_rew_mean, rewards/format/mean, charts/episodic_return",
    "score": "eval_rougeL, eval_f1_macro, truthfulqa_mc/mc2, humaneval/pass@1, rewards/margins, "
    "metrics/mAP50-95(B), coco/bbox_mAP",
    "gradient_norm": "grad_norm, optim/total_grad_norm, gnorm, actor/grad_norm, grad-norm",
    "rate": "learning_rate, lr-AdamW, lr-Adam/pg1, optim/learning_rate_group0, actor/lr",
    "setting": "loss_scale, lr-AdamW-momentum, lr-AdamW-weight_decay, batch_size_in_tokens, "
    "grad_acc_steps",
    "epoch": "epoch, train/epoch",
    "clock": "eval_samples_per_second, eval_runtime, num_input_tokens_seen, total_flos, tok/s, "
    "num_tokens, throughput/device/tokens_per_second, trainer/global_step, loss_time, mfu",
    "unknown": "z_loss, train/ZLoss, aux_loss, loss/kl, actor/pg_loss, critic/loss, d_loss, "
    "rewards/chosen, reward_std, rewards/format/std, objective/non_score_reward, loss_weight, "
    "crows_pairs_english/pct_stereotype, error_detection/multiple_choice_grade, top1, entropy, "
    "truthfulqa_gen/bleu_diff, eval/downstream_soft_log/piqa_val_rc_5shot_soft_log, acc_stderr, "
    "time_qa/brier_score, weight_norm, /, error_free_rate, no_error_rate",
}


@pytest.mark.parametrize("kind", NAMES)
def test_the_kind(kind):
    found = {name: meaning_of(name).kind for name in NAMES[kind].split(", ")}
    assert found == dict.fromkeys(found, kind)


def test_the_split():
    splits = {
        "loss": "train",
        "Loss/valid": "val",
        "train/val_loss": "val",
        "eval_train_loss": "train",
        "test_acc": "test",
        "hendrycksTest-marketing/acc": "",
        "wikitext/loss": "",
    }
    assert {name: meaning_of(name).split for name in splits} == splits
