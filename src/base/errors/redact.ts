/** Redacts the password in a URL's userinfo, and the values of query parameters whose names indicate a secret. */
export const redactPasswords = (text: string): string =>
  text
    .replace(/(:\/\/[^\s:/@]{0,200}:)\S{1,500}@/g, '$1***@')
    .replace(/([?&][\w-]{0,30}(?:password|secret|token|signature|key)=)[^\s&]+/gi, '$1***');
