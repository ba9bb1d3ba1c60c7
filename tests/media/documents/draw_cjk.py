"""Draws the product's cjk.png: python -m tests.media.documents.draw_cjk NotoSansCJK-Regular.ttc"""

import sys

from PIL import Image, ImageDraw, ImageFont

from dynamo_mm.media.documents.letters import CJK_SHEET


def common(encoding, last_row):
    pairs = (bytes([row, cell]) for row in range(0xB0, last_row) for cell in range(0xA1, 0xFF))
    return b"".join(pairs).decode(encoding)


if __name__ == "__main__":
    kana = "".join(map(chr, range(0x3041, 0x30F7)))
    text = common("gb2312", 0xD7)[::9] + common("euc-kr", 0xC9)[::16] + kana
    sheet, font = Image.new("L", (1120, 1120)), ImageFont.truetype(sys.argv[1], 32)
    for number, letter in enumerate(text):
        place = number % 28 * 40 + 20, number // 28 * 40 + 20
        ImageDraw.Draw(sheet).text(place, letter, 255, font, "mm")
    sheet.point(lambda level: round(level / 85) * 85).quantize(4).save(CJK_SHEET, optimize=True)
