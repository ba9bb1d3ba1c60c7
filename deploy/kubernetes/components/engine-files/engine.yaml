max_num_tokens: 4096
