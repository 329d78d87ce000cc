export { formatBytes, formatCount, formatDuration } from '../base/settings/units.ts';

const compactFormat = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

export const formatCompact = (count: number): string => compactFormat.format(count);
export const formatPercent = (fraction: number): string => `${Math.round(100 * fraction)}%`;
export const formatValue = (value: unknown): string => (typeof value === 'string' ? value : JSON.stringify(value));
export const truncateText = (text: string, maxLength: number): string =>
  text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
export const formatPlural = (count: number, noun: string): string =>
  `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
