/** Computes medians and formats measurements. */
export function summarizeTimings(seconds) {
  const sorted = seconds.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return { seconds, medianSeconds: (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2 };
}

export const formatSeconds = (seconds) => `${seconds.toFixed(seconds < 1 ? 3 : 2)} s`;
export const formatCount = (count) => Math.round(count).toLocaleString('en-US');
export const formatRatio = (ratio) => `${ratio.toFixed(2)}×`;
export const formatBytes = (bytes) => (bytes === null ? 'n/a' : `${Math.round(bytes / 2 ** 20)}MB`);
export const formatTargetStatus = (isMet) => (isMet === null ? 'n/a' : isMet ? 'met' : '**missed**');
