"""The engines that sample GRPO's rollouts, each kept in step with the policy's weights."""
