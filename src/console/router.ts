/** Client-side routing. Each view has a URL, and links navigate without a page reload. */
import { ObservableValue } from './observable-value.ts';

export const currentUrl = new ObservableValue(new URL(location.href));

/** Template tag that URL-encodes each interpolated value as one path segment. */
export const encodePath = (parts: TemplateStringsArray, ...values: string[]): string =>
  String.raw(parts, ...values.map(encodeURIComponent));

/** Appends `query` to `base`, omitting falsy values. */
export function appendQuery(base: string, query: Record<string, string | number | null | undefined>): string {
  const entries = Object.entries(query).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
  return entries.length > 0 ? `${base}?${new URLSearchParams(entries)}` : base;
}

export function navigateToUrl(url: string, method: 'pushState' | 'replaceState' = 'pushState'): void {
  history[method](null, '', url);
  currentUrl.set(new URL(location.href));
}

export function interceptLinks(): void {
  addEventListener('popstate', () => currentUrl.set(new URL(location.href)));
  addEventListener('click', (event) => {
    const link = (event.target as Element).closest('a[href^="/"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigateToUrl((link as HTMLAnchorElement).href);
  });
}
