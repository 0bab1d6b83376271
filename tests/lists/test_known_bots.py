"""`known_bot` finds crawlers and scripts, and no person. The people's agents are made up in real forms."""

# ruff: noqa: E501

import pytest
from crawleruseragents import CRAWLER_USER_AGENTS_DATA

from adflow.jobs.clicks.rules.matchers import bot_patterns, finder

WEBKIT = "AppleWebKit/537.36 (KHTML, like Gecko)"
ANDROID = (
    f"Mozilla/5.0 (Linux; Android 15; {{}}; wv) {WEBKIT} Version/4.0 Chrome/131.0.0.0 Mobile Safari/537.36"
)
IPHONE = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148"
DESKTOP = f"Mozilla/5.0 (Windows NT 10.0; Win64; x64) {WEBKIT} Chrome/131.0.0.0 Safari/537.36"


def items(text):
    return [item.strip() for item in text.replace("\n", "|").split("|") if item.strip()]


DEVICES = items("""
    K | SM-S928B | Pixel 9 Pro | CPH2557 | RMX3630 | 23129RAA4G | moto g54 5G | Infinix X6833B | TECNO KI5k | V2250
    ViewSonic T1 | Cherry Sonic | Sonic | CUBOT KINGKONG 9 | Cubot X30 | CUBOT_NOTE_20 | HTC Butterfly s | FEVER
    Wiko Fever | Kids9 Pro | Odin | Odin2 | speedy | Expanse | Magellan T7 | Nitro-AN515 | Yeti | Charlotte
    Adventurer | Trove | Synapse | Spider | Robot 5 | KFTRWI | AFTMM | Quest 3 | Smart Box v008/1.0 | LIGHTNING/2
""")
BUILDS = items(
    "AP3A.240617.008 | AP3A.240905.015.A2 | AQ3A.240812.002 | UP1A.231005.007 | BP2A.250605.031 | TP1A.220624.014"
)
SUFFIXES = items("""
    [FB_IAB/FB4A;FBAV/500.0.0.1.1;] MetaIAB Facebook | [FBAN/FBIOS;FBAV/490.0;FBDV/iPhone16,2] | MetaIAB Instagram
    Instagram 406.0.0.58 Android (35/15; 480dpi; 1080x2400; TCL; 9080G; Odin; mt6833; en_US@calendar=gregorian)
    musical_ly_37.5 BytedanceWebview/d8a21c6 | Snapchat/13.20 (like Safari/8619) | [Pinterest/Android] | [LinkedInApp]/9.30
    Twitter for iPhone/10.68 | TwitterAndroid | Line/14.20.0/IAB | KAKAOTALK 11.2.0 | NAVER(inapp; search; 2000; 12.9)
    MicroMessenger/8.0.54 NetType/WIFI Language/zh_CN Operator/ChinaMobile | QQ/9.1.5 | Weibo (iPhone16,2) | baiduboxapp/14.0
    SogouMobileBrowser/5.28.12 | SogouMSE,SogouMobileBrowser/6.2 | SogouSearch Android1.0 version3.0 | SE 2.X MetaSr 1.0
    Telegram-Android/11.5 | WhatsApp/2.24.25 | WAiOS/2.24 | Viber/24.1.0 | GSA/345.0 | YJApp-ANDROID jp.co.yahoo.android.yjtop/3.1
    DaumApps/6.9 Daum/6.9 | coc_coc_browser/130.0 | coccoc/130.0 | YaBrowser/24.12 | YandexSearch/24.1 | DuckDuckGo/5 | Ecosia android@131
    QwantMobile/6.0 | Edg/131.0 | OPR/115.0 | SamsungBrowser/27.0 | UCBrowser/13.7 | HuaweiBrowser/15.0 | Silk/130.1 like Chrome
    XiaoMi/MiuiBrowser/14.2 | Code/1.96.2 Electron/32.2.6 | Trae/1.107.1 | Notion/4.2.0 | Slack/4.41 | discord/1.0.9175 | Fluid/2.1
    Valve Steam Client | Outlook-iOS/2.0 | Reddit/2024.50 | Flipboard/4.3 | wp-android/25.6 | Hatena-Bookmark/5.0 | outbrain-sdk/4.2
""")
APPS = items("""
    Asana | Blackboard | Bluesky | Daum | Disqus | Feedly | Freespoke | Friendica | Goodreads | GoogleDocs | GoPay | Grammarly
    HubSpot | inoreader | Instapaper | Lemmy | MailChimp | Mastodon | NewsBlur | NewsNow | NextCloud | Notion | Overcast | PayPal
    PocketCasts | Podimo | Sogou | Sonic | Splunk | Stripe | Swisscows | Tumblr | Tweakers | upday | Viber | WhatsApp | WordPress
    Plinko | Copyright | Determined | Chirp | Devin | ru.mail.ru | Spotify | Pinterest | Telegram | Discord | Twitter | LinkedIn
""")
OTHERS = items("""
    okhttp/4.12.0 | okhttp/3.14.9 | News/5.1 okhttp/4.9.3 | Dalvik/2.1.0 (Linux; U; Android 14; SM-A546B Build/UP1A.231005.007)
    Apache-HttpClient/UNAVAILABLE (java 1.4) | HttpUrlConnection Android/14 | Dart/3.5 (dart:io) | ktor-client | Cronet/131.0
    Shop/2.1 (com.example.shop; build:7; iOS 18.1.0) Alamofire/5.9.1 | UnityPlayer/2022.3 (UnityWebRequest/1.0, libcurl/8.5.0-DEV)
    Roku/DVP-14.0 | AppleCoreMedia/1.0.0.22B83 | ExoPlayerLib/2.19.1 | Overcast/3.0 (+http://overcast.fm/; iOS podcast app)
    Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0 | Opera/9.80 (Android; Opera Mini/86.0) Presto/2.12
    Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 6.1; Trident/4.0; SogouExplorer) | Amazon CloudFront
""")
BOTS = items(f"""
    curl/8.5.0 | Wget/1.21 | python-requests/2.32 | Python-urllib/3.12 | python-httpx/0.27 | Go-http-client/2.0 | axios/1.7.9
    node-fetch | Scrapy/2.11 | Apache-HttpClient/4.5.14 (Java/17) | facebookexternalhit/1.1 | WhatsApp/2.24.25.77 A | Viber
    Sogou web spider/4.0 | Sogou Orion spider/3.0 | {ANDROID.format("K")} (compatible; Sogou web spider/4.0)
    {ANDROID.format("Nexus 5X Build/AP3A.240617.008")} (compatible; Googlebot/2.1; +http://www.google.com/bot.html)
    {DESKTOP.replace("Chrome", "HeadlessChrome")} | {DESKTOP} PhantomJS/2.1 | Mozilla/5.0 (compatible; Sonic/1.0)
""")
# The package's examples for these patterns are people's agents.
PEOPLES = (
    r"AP3A\.240617\.008", "MetaIAB Facebook", "okhttp", "BTWebClient", "Amazon CloudFront", r"Code\/1\.", r"Trae\/", "Fluid",
)  # fmt: skip


@pytest.fixture(scope="module")
def is_bot():
    return finder(bot_patterns())


def test_no_person_is_a_bot(is_bot):
    people = [ANDROID.format(f"{device} Build/{build}") for device in DEVICES for build in BUILDS]
    for browser in (ANDROID.format("K"), IPHONE, DESKTOP):
        people += [browser, *(f"{browser} {suffix}" for suffix in SUFFIXES)]
    for app in APPS:
        people += [f"{app}/412 CFNetwork/1568.200.51 Darwin/24.1.0", f"{app}/8.2 (Android 14; Pixel 8)"]
        people.append(f"{IPHONE} {app}/8.2")
    assert list(filter(is_bot, people + OTHERS)) == []


def test_crawlers_and_scripts_are_bots(is_bot):
    examples = [
        agent
        for crawler in CRAWLER_USER_AGENTS_DATA
        if crawler["pattern"] not in PEOPLES
        for agent in crawler["instances"]
    ]
    assert [agent for agent in BOTS + examples if not is_bot(agent)] == []
