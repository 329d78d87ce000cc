/** Stores the token in `localStorage`. Unlike a cookie, it is never attached to requests from other sites. */
import { ObservableValue } from './observable-value.ts';

const STORAGE_KEY = 'millrace.token';

export const session = new ObservableValue({ token: localStorage.getItem(STORAGE_KEY), wasRejected: false });

export function signIn(token: string): void {
  localStorage.setItem(STORAGE_KEY, token);
  session.set({ token, wasRejected: false });
}

export function signOut(wasRejected = false): void {
  localStorage.removeItem(STORAGE_KEY);
  session.set({ token: null, wasRejected });
}

/** Signs in with the token in the URL fragment, and removes the fragment so that the URL is safe to share. */
export function signInFromLink(): void {
  const token = new URLSearchParams(location.hash.slice(1)).get('token');
  if (!token) return;
  history.replaceState(null, '', location.pathname + location.search);
  signIn(token);
}
