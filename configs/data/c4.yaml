# English C4, streamed from the Hub, with the tokenizer of the GaLore paper.
path: allenai/c4
name: en
streaming: true
tokenizer: google-t5/t5-small
