# Not a model: settings for --env, which give stacks of four grey 84x84 frames. Needs the atari extra.
id: ALE/Pong-v5
atari: true
frame_stack: 4
