CREATE TABLE ad_province_top3 (
    `date` DATE NOT NULL,
    province VARCHAR(255) NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    `position` INT NOT NULL,
    PRIMARY KEY (`date`, province, `position`)
) $options COMMENT='adflow 006'
