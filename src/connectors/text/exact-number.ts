const getSignificantDigits = (numeral: string) => numeral.replace(/e.*|\D/gi, '').replace(/^0+|(?<!0)0+$/g, '');

/** Whether the decimal `numeral` round-trips through `Number` without losing significant digits. */
export function isExactNumber(numeral: string): boolean {
  const number = Number(numeral);
  return Number.isFinite(number) && getSignificantDigits(String(number)) === getSignificantDigits(numeral);
}
