name: openai
