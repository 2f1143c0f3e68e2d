"""Add tokens to distilgpt2, and train only their rows."""

import torch
import transformers

import retouch as rt

NAME = "distilbert/distilgpt2"


def main(steps=10):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.GPT2LMHeadModel.from_pretrained(NAME).requires_grad_(False)
    old, table = len(tokenizer), model.transformer.wte.weight.requires_grad_()
    tokenizer.add_tokens(["<city>", "<river>"])
    rt.resize(model, {"*.wte.weight": len(tokenizer)})
    tokens = tokenizer("The bridge in<city> crosses the<river>.", return_tensors="pt").input_ids
    optimizer, before, losses = torch.optim.AdamW([table], 0.01), table.detach().clone(), []
    with rt.freeze(rt.weights(model).each["*.wte.weight"].at[:old], optimizer):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    rows = (table != before).any(1).nonzero().flatten().tolist()
    return {"first loss": losses[0], "last loss": losses[-1], "rows changed": rows}


if __name__ == "__main__":
    print(main())
