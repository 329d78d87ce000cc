/** Default options for `expect.poll`. Code that runs in hooks, where `expect.poll` throws, uses `vi.waitUntil`. */
export const POLL_OPTIONS = { timeout: 60_000, interval: 10 };
